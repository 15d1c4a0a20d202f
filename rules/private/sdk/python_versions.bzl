"""Chooses the wheels for the Python that will import them.

The rules' own programs, and so a model's `deps`, run on the SDK's Python. A consumer's program runs on
its own toolchain. `@torch_sdk//:torch` and its kin are the wheels for whichever one depends on them.
"""

PYTHON_VERSIONS = ["3.11", "3.12", "3.13"]  # The first is the default. torch_provision/host.py has the same list.

_TOOLCHAIN_TYPE = Label("@bazel_tools//tools/python:toolchain_type")

def repository_for(name, version, sdk_version):
    """Returns the name of one of the SDK's repositories for a Python version."""
    return name if version == sdk_version else "{}_py{}".format(name, version.replace(".", ""))

def _version_of(runtime):
    path = runtime.interpreter.short_path if runtime.interpreter else runtime.interpreter_path
    if "torch_sdk_python" in path:
        return ""
    info = getattr(runtime, "interpreter_version_info", None)
    if info and info.minor:
        return "{}.{}".format(info.major, info.minor)

    # An older rules_python gives no version. The path often does, as in /usr/bin/python3.12.
    return ([each for each in PYTHON_VERSIONS if each in path.replace("_", ".")] + [""])[0]

def _toolchain_version_impl(ctx):
    toolchain = ctx.toolchains[_TOOLCHAIN_TYPE]
    return config_common.FeatureFlagInfo(value = _version_of(toolchain.py3_runtime) if toolchain and toolchain.py3_runtime else "")

toolchain_version = rule(
    implementation = _toolchain_version_impl,
    doc = "A flag whose value is the version of the consumer's Python toolchain, or empty if it is the SDK's or unknown.",
    toolchains = [config_common.toolchain_type(_TOOLCHAIN_TYPE, mandatory = False)],
)

def sdk_or_own_alias(name, sdk, own):
    """Declares an alias of `sdk` for the rules' own programs, and of `own` for a consumer's."""
    native.alias(name = name, actual = select({Label(":is_on_sdk_python"): sdk, "//conditions:default": own}))

def wheels_alias(name, repository, target, sdk_version, for_consumers = None):
    """Declares an alias of the wheels for the right Python version.

    Args:
        name: The alias's name.
        repository: The repository of the wheels for the SDK's Python.
        target: The library in it.
        sdk_version: The SDK's Python version.
        for_consumers: A library that a consumer's programs get instead, if any.
    """
    labels = {each: "@{}//:{}".format(repository_for(repository, each, sdk_version), target) for each in PYTHON_VERSIONS}

    # This alias is apart, so that the rules' own programs never resolve the consumer's toolchain.
    by_toolchain = {Label(":toolchain_is_" + each): label for each, label in labels.items()}
    native.alias(name = name + "_by_toolchain", actual = select(by_toolchain | {"//conditions:default": labels[sdk_version]}))
    sdk_or_own_alias(name = name, sdk = labels[sdk_version], own = for_consumers or name + "_by_toolchain")
