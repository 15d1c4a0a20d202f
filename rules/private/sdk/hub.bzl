"""`@torch_sdk`: a label for each locked wheel, which costs no download until it is used."""

load(":own_lock.bzl", "group_of", "parse_lock")

_HEADER = """\
load("@rules_python//python:py_library.bzl", "py_library")
load("@rules_torch_export//rules/private/sdk:python_versions.bzl", "sdk_or_own_alias", "wheels_alias")

package(default_visibility = ["//visibility:public"])
"""

# A consumer's own lock may lack some, and then still serves the models that do not need them.
_FOR_HUGGINGFACE_MODELS = ["transformers", "timm", "torchvision", "av", "pillow", "protobuf", "sentencepiece"]

# For each library of the package `groups`, what takes its place from a consumer's pip hub.
_FROM_PIP_HUB = {"numpy": ["numpy"], "torch": ["numpy", "safetensors", "torch"], "cuda": ["numpy", "safetensors", "torch"]}

def _call(function, **arguments):
    return "{}({})".format(function, ", ".join(["{} = {}".format(name, repr(value)) for name, value in arguments.items()]))

def _groups_package(rctx):
    """Returns a BUILD file with a library for each group, and for the parts that the runtimes need."""
    libraries = {group: (group, "wheels") for group in rctx.attr.groups} | {
        "executorch_runtime": ("executorch", "runtime"),
        "numpy": ("numpy", "numpy"),
        "tvm_runtime": ("tvm", "runtime"),
        "typing_extensions": ("numpy", "typing_extensions"),
    }
    lines = [_HEADER]
    for name, (group, target) in libraries.items():
        own = rctx.attr.pip_hub and _FROM_PIP_HUB.get(name)
        if own:
            lines.append(_call("py_library", name = name + "_from_pip_hub", deps = ["{}//{}".format(rctx.attr.pip_hub, each) for each in own]))
        arguments = dict(repository = "torch_sdk_wheels_" + group, target = target, sdk_version = rctx.attr.python_version)
        lines.append(_call("wheels_alias", name = name, for_consumers = name + "_from_pip_hub" if own else None, **arguments))
    return "\n".join(lines)

def _sdk_hub_impl(rctx):
    own = parse_lock(rctx.read(rctx.attr.own_lock) if rctx.attr.own_lock else "")
    groups = {name: group_of(name, own) for name in own.packages}
    for lock, group in rctx.attr.locks.items():
        for name in parse_lock(rctx.read(lock)).packages:
            groups.setdefault(name, group)
    groups |= {"torch_cuda": "cuda", "typing_extensions": "typing_extensions"}
    lines = [_HEADER, _call("alias", name = "libcudart", actual = "@torch_sdk_wheels_cuda//:libcudart")]
    for name, group in groups.items():
        # The consumer's lock is in its hub too, and there a group holds only what the runtimes need.
        is_in_hub = rctx.attr.pip_hub and name in own.packages and name != "torch"
        own_label = "{}//{}".format(rctx.attr.pip_hub, name) if is_in_hub else "//groups:" + group
        lines.append(_call("sdk_or_own_alias", name = name, sdk = "//groups:" + group, own = own_label))
    deps = [":" + name for name in _FOR_HUGGINGFACE_MODELS if name in groups]
    rctx.file("BUILD.bazel", "\n".join(lines + [_call("py_library", name = "for_huggingface_models", deps = deps)]))
    rctx.file("groups/BUILD.bazel", _groups_package(rctx))
    rctx.file("version.bzl", "PYTHON_VERSION = {}\n".format(repr(rctx.attr.python_version)))

sdk_hub = repository_rule(
    implementation = _sdk_hub_impl,
    attrs = {
        "groups": attr.string_list(),
        "locks": attr.label_keyed_string_dict(doc = "Each lock, with the name of its group."),
        "own_lock": attr.label(doc = "The consumer's, whose packages come first."),
        "pip_hub": attr.string(doc = "The consumer's repository of packages, as the start of a label."),
        "python_version": attr.string(),
    },
)
