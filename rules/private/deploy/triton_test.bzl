"""The rule `triton_test`, which checks a repository's models through a real Triton server."""

load("//rules/private:attributes.bzl", "needing_a_runtime")
load("//rules/private:python.bzl", "PYTHON_ATTRS")
load("//rules/private/artifact:gpu.bzl", "GPU_EXEC_GROUPS", "for_running", "test_placement")
load("//rules/private/artifact:test_settings.bzl", "TOLERANCE_ATTRS", "decode_tolerances", "encode_tolerances", "pytest_program", "write_settings")
load("//rules/private/sdk:transitions.bzl", "sdk_library")
load(":triton_repository.bzl", "TritonServerInfo", "server_of")

def _triton_test_impl(ctx):
    artifacts = ctx.attr.server[TritonServerInfo].models.artifacts
    settings = write_settings(ctx, {
        "models": {name: {"cases": each.cases.short_path, "manifest": each.manifest.short_path} for name, each in artifacts.items()},
        "server": ctx.executable.server.short_path,
        "tolerances": decode_tolerances(ctx),
    })
    files = [settings] + [file for each in artifacts.values() for file in (each.cases, each.manifest)]
    program = pytest_program(
        ctx,
        module = "triton_test",
        libraries = ctx.attr._checks,
        roots = [],
        settings = settings,
        files = [depset(files)],
        runfiles = ctx.attr.server[DefaultInfo].default_runfiles,
    )
    on_gpu = [each for each in artifacts.values() if each.device == "cuda"]
    return [program] + (test_placement(on_gpu[0]) if on_gpu else [])

_triton_test = rule(
    implementation = _triton_test_impl,
    attrs = PYTHON_ATTRS | TOLERANCE_ATTRS | {
        "runnable": attr.label(cfg = for_running),
        "server": attr.label(providers = [TritonServerInfo], executable = True, cfg = "target"),
        "_checks": sdk_library("//tools/torch_checks:triton_checks"),
    },
    exec_groups = GPU_EXEC_GROUPS,
    test = True,
)

def triton_test(name, repository, rtol = None, atol = None, min_cosine = None, **kwargs):
    """Starts Triton on a repository, and replays each artifact's cases through `tritonclient`, over HTTP and gRPC.

    Args:
        name: The target's name.
        repository: A `triton_repository`.
        rtol: As for `py_artifact_test`. It applies to all of the artifacts.
        atol: The same.
        min_cosine: The same.
        **kwargs: Common attributes of tests, such as `size` and `tags`.
    """
    server = server_of(repository)
    _triton_test(name = name, server = server, runnable = server, **(encode_tolerances(rtol, atol, min_cosine) | needing_a_runtime(kwargs)))
