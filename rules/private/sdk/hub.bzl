"""`@torch_sdk`: a label for each locked wheel, which costs no download until it is used."""

load(":own_lock.bzl", "group_of", "parse_lock")

_ALIAS = """\
alias(
    name = {name},
    actual = {actual},
    visibility = ["//visibility:public"],
)
"""

# A consumer's own lock may lack some, and then still serves the models that do not need them.
_FOR_HUGGINGFACE_MODELS = ["transformers", "timm", "torchvision", "av", "pillow", "protobuf", "sentencepiece"]
_LIBRARY = """\
load("@rules_python//python:py_library.bzl", "py_library")

py_library(
    name = "for_huggingface_models",
    deps = {deps},
    visibility = ["//visibility:public"],
)
"""

def _sdk_hub_impl(rctx):
    own = parse_lock(rctx.read(rctx.attr.own_lock) if rctx.attr.own_lock else "")
    groups = {name: group_of(name, own) for name in own.packages}
    for lock, group in rctx.attr.locks.items():
        for name in parse_lock(rctx.read(lock)).packages:
            groups.setdefault(name, group)
    labels = {name: "@torch_sdk_wheels_{}//:wheels".format(group) for name, group in groups.items()}

    # A service that needs no torch still needs NumPy, so that label brings nothing else.
    labels["numpy"] = "@torch_sdk_wheels_torch//:numpy"
    aliases = [_ALIAS.format(name = repr(name), actual = repr(label)) for name, label in labels.items()]
    library = _LIBRARY.format(deps = depset([labels[name] for name in _FOR_HUGGINGFACE_MODELS if name in labels]).to_list())
    rctx.file("BUILD.bazel", "\n".join([library] + aliases))

sdk_hub = repository_rule(
    implementation = _sdk_hub_impl,
    attrs = {
        "locks": attr.label_keyed_string_dict(doc = "Each lock, with the name of its group."),
        "own_lock": attr.label(doc = "The consumer's, whose packages come first."),
    },
)
