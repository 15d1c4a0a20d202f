"""The module extension that provides `@torch_sdk`."""

load("//rules/private/sdk:repositories.bzl", "sdk_repositories")

def _lock(module_ctx, tag_name):
    locks = [tag.lock for module in module_ctx.modules if module.is_root for tag in getattr(module.tags, tag_name)]
    if len(locks) > 1:
        fail("Call `{}` only once; got the locks {}".format(tag_name, locks))
    return locks[0] if locks else None

def _torch_export_impl(module_ctx):
    sdk_repositories(sdk_lock = _lock(module_ctx, "sdk"), tensorrt_classic_lock = _lock(module_ctx, "tensorrt_classic"))
    return module_ctx.extension_metadata(reproducible = True)

_sdk = tag_class(
    doc = "Your own wheels, in place of the SDK's.",
    attrs = {"lock": attr.label(mandatory = True, doc = "A requirements file with hashes, for Python 3.11, with torch, numpy and safetensors.")},
)

_tensorrt_classic = tag_class(
    doc = "The wheels behind `tensorrt = \"classic\"`.",
    attrs = {"lock": attr.label(mandatory = True, doc = "A requirements file with hashes, without torch and what torch needs.")},
)

torch_export = module_extension(
    implementation = _torch_export_impl,
    tag_classes = {"sdk": _sdk, "tensorrt_classic": _tensorrt_classic},
    doc = """Declares the pinned interpreter, C++ compiler and wheels. Each is fetched on first use.

Call `use_repo(torch_export, "torch_sdk")` to depend on a wheel, such as `@torch_sdk//:timm`. A process
holds one torch, so only the root module's tags count.
""",
)
