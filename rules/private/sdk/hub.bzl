"""`@torch_sdk`: a label for each locked wheel, which costs no download until it is used."""

_ALIAS = """\
alias(
    name = {name},
    actual = {actual},
    visibility = ["//visibility:public"],
)
"""

def _sdk_hub_impl(rctx):
    groups = {}
    for lock, group in rctx.attr.locks.items():
        for line in rctx.read(lock).splitlines():
            if "==" in line:
                groups.setdefault(line.partition("==")[0].replace("-", "_"), group)
    aliases = [_ALIAS.format(name = repr(name), actual = repr(group)) for name, group in groups.items()]
    rctx.file("BUILD.bazel", "\n".join(aliases))

sdk_hub = repository_rule(
    implementation = _sdk_hub_impl,
    attrs = {"locks": attr.label_keyed_string_dict(doc = "Each lock, with the target that installs it.")},
)
