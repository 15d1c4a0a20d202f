"""The module extension that provides `@torch_sdk`."""

load("//rules/private/sdk:repositories.bzl", "sdk_repositories")

def _value(module_ctx, tag_name, attribute):
    tags = [tag for module in module_ctx.modules if module.is_root for tag in getattr(module.tags, tag_name)]
    if len(tags) > 1:
        fail("Call `torch_export.{}` only once, with all of its attributes".format(tag_name))
    return getattr(tags[0], attribute) if tags else None

def _torch_export_impl(module_ctx):
    pip_hub = _value(module_ctx, "sdk", "pip_hub")
    sdk_repositories(
        sdk_lock = _value(module_ctx, "sdk", "lock"),
        tensorrt_classic_lock = _value(module_ctx, "tensorrt_classic", "lock"),
        python_version = _value(module_ctx, "sdk", "python_version"),
        pip_hub = pip_hub and str(pip_hub).partition("//")[0],
    )
    return module_ctx.extension_metadata(reproducible = True)

_sdk = tag_class(
    doc = "The Python and the wheels that the SDK has.",
    attrs = {
        "lock": attr.label(doc = "Your own wheels, in place of the SDK's: a requirements file with hashes, which has torch, numpy and safetensors."),
        "pip_hub": attr.label(doc = "A repository of `pip.parse`, such as `@pypi`. Your programs then get its torch, numpy and safetensors, and not the SDK's."),
        "python_version": attr.string(doc = "The Python that captures, compiles and tests models: `3.11`, which is the default, `3.12` or `3.13`."),
    },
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
