"""The module extension that provides `@torch_sdk`."""

load("//rules/private/sdk:repositories.bzl", "sdk_repositories")

def _torch_export_impl(module_ctx):
    locks = [tag.lock for module in module_ctx.modules if module.is_root for tag in module.tags.tensorrt_classic]
    if len(locks) > 1:
        fail("Call `tensorrt_classic` only once; got the locks {}".format(locks))
    sdk_repositories(tensorrt_classic_lock = locks[0] if locks else None)
    return module_ctx.extension_metadata(reproducible = True)

_tensorrt_classic = tag_class(
    doc = "The wheels behind `tensorrt = \"classic\"`. Only the root module's tag counts.",
    attrs = {"lock": attr.label(mandatory = True, doc = "A requirements file with hashes, without torch and what torch needs.")},
)

torch_export = module_extension(
    implementation = _torch_export_impl,
    tag_classes = {"tensorrt_classic": _tensorrt_classic},
    doc = """Declares the pinned interpreter, C++ compiler and wheels. Each is fetched on first use.

Call `use_repo(torch_export, "torch_sdk")` to depend on a wheel, such as `@torch_sdk//:timm`.
""",
)
