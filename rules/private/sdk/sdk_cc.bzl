"""Chooses the compiler of the C++ runtimes.

Every artifact depends on its back end's C++ targets. They are built with the SDK's compiler, so that
a consumer needs none of its own. A service, though, must get them from its own toolchain.
"""

load("//rules/private/artifact:validation.bzl", "SKIPS_VALIDATION")

_EXTRA_TOOLCHAINS = "//command_line_option:extra_toolchains"
_FOR_SERVICE = str(Label("//rules/private:for_service"))
_SDK_CC = str(Label("//rules/toolchains:sdk_cc"))

def _with_sdk_cc_impl(settings, _attr):
    toolchains = settings[_EXTRA_TOOLCHAINS]
    is_kept = settings[_FOR_SERVICE] or _SDK_CC in toolchains
    return {_EXTRA_TOOLCHAINS: toolchains if is_kept else toolchains + [_SDK_CC], _FOR_SERVICE: False, SKIPS_VALIDATION: False}

with_sdk_cc = transition(
    implementation = _with_sdk_cc_impl,
    inputs = [_EXTRA_TOOLCHAINS, _FOR_SERVICE],
    outputs = [_EXTRA_TOOLCHAINS, _FOR_SERVICE, SKIPS_VALIDATION],
)

def _for_service_impl(_settings, _attr):
    # Only the artifact's runtime is wanted here. Validating it would build the model a second time.
    return {_FOR_SERVICE: True, SKIPS_VALIDATION: True}

# Beneath this transition, `with_sdk_cc` leads back to the service's own configuration.
for_service = transition(implementation = _for_service_impl, inputs = [], outputs = [_FOR_SERVICE, SKIPS_VALIDATION])
