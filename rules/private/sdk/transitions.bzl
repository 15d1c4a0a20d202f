"""Chooses the C++ compiler and the Python version that a dependency is configured for.

Every artifact depends on its back end's runtimes. They are configured for the SDK's compiler and
Python, so that a consumer needs no toolchain of its own. A service, though, must get them for its own
toolchain. So its library depends on the artifact a second time, only to take the runtime.
"""

load("@torch_sdk//:version.bzl", "PYTHON_VERSION")

SKIPS_VALIDATION = str(Label("//rules/private:skips_validation"))

_EXTRA_TOOLCHAINS = "//command_line_option:extra_toolchains"
_FOR_SERVICE = str(Label(":for_service"))
_SDK_CC = str(Label("//rules/toolchains:sdk_cc"))
_SERVICE_RESET = {_FOR_SERVICE: "", SKIPS_VALIDATION: False}

# pip.parse chooses its wheels by the second.
_SDK_PYTHON = {str(Label(":on_sdk_python")): True, str(Label("@rules_python//python/config_settings:python_version")): PYTHON_VERSION}

def _with_sdk_cc_impl(settings, _attr):
    toolchains = settings[_EXTRA_TOOLCHAINS]
    is_kept = settings[_FOR_SERVICE] == "cc" or _SDK_CC in toolchains
    return _SERVICE_RESET | {_EXTRA_TOOLCHAINS: toolchains if is_kept else toolchains + [_SDK_CC]}

with_sdk_cc = transition(
    implementation = _with_sdk_cc_impl,
    inputs = [_EXTRA_TOOLCHAINS, _FOR_SERVICE],
    outputs = [_EXTRA_TOOLCHAINS] + _SERVICE_RESET.keys(),
)

def _with_sdk_python_impl(_settings, _attr):
    return _SERVICE_RESET | _SDK_PYTHON

# For libraries that only the SDK's Python imports.
with_sdk_python = transition(implementation = _with_sdk_python_impl, inputs = [], outputs = _SERVICE_RESET.keys() + _SDK_PYTHON.keys())

def _as_python_runtime_impl(settings, _attr):
    return (settings if settings[_FOR_SERVICE] == "python" else _SDK_PYTHON) | _SERVICE_RESET

# For libraries that a Python service imports too.
as_python_runtime = transition(
    implementation = _as_python_runtime_impl,
    inputs = [_FOR_SERVICE] + _SDK_PYTHON.keys(),
    outputs = _SERVICE_RESET.keys() + _SDK_PYTHON.keys(),
)

def _for_service(language):
    # Validating the artifact here would build the model a second time.
    settings = {_FOR_SERVICE: language, SKIPS_VALIDATION: True}
    return transition(implementation = lambda _settings, _attr: settings, inputs = [], outputs = settings.keys())

# Beneath these, `with_sdk_cc` or `as_python_runtime` leads back to the service's own configuration.
for_cc_service = _for_service("cc")
for_python_service = _for_service("python")

def sdk_library(default, **kwargs):
    """Returns an attribute for one library that only the SDK's Python imports. Its value is a list."""
    return attr.label(default = default, cfg = with_sdk_python, **kwargs)
