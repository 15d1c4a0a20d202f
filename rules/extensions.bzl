"""The module extension that provides `@torch_sdk`."""

load("//rules/private/sdk:repositories.bzl", "sdk_repositories")

def _torch_export_impl(module_ctx):
    sdk_repositories()
    return module_ctx.extension_metadata(reproducible = True)

torch_export = module_extension(
    implementation = _torch_export_impl,
    doc = """Declares the pinned interpreter, C++ compiler and wheels. Each is fetched on first use.

Call `use_repo(torch_export, "torch_sdk")` to depend on a wheel, such as `@torch_sdk//:timm`.
""",
)
