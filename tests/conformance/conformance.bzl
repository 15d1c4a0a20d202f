"""The tests that every back end for the CPU must pass."""

load("@rules_python//python:py_binary.bzl", "py_binary")
load("//tests/support:pytest_test.bzl", "pytest_test")

def conformance_suite(name, suffixes, deps, cc_runner = None, operators_in_ci = 3):
    """Declares `<name>_test`, and `<name>_sweep`, which tries every operator and is manual.

    Args:
        name: The back end's package in the exporter.
        suffixes: Those of its artifact's files.
        deps: Its exporter and its Python runtime.
        cc_runner: The name of its C++ runtime in //runtime/cc, if it has one.
        operators_in_ci: How many operators the test draws.
    """
    env = {
        "BACK_END": name,
        "CC_RUNNER": cc_runner or "",
        "COMPILER_FILES": "$(rootpaths @torch_sdk_compiler//:folder)",
        "OPERATORS_IN_CI": str(operators_in_ci),
        "SUFFIXES": " ".join(suffixes),
    }
    compiler, deps = ["@torch_sdk_compiler//:folder"], deps + [Label(":conformance")]
    pytest_test(
        name = name + "_test",
        timeout = "long",
        # The operators come first, since they fork, and a back end's threads do not survive that.
        srcs = [Label(":" + each + "_test.py") for each in ["operators", "numbers", "calls"]],
        data = compiler + (["//runtime/cc:{}_test_runner".format(cc_runner)] if cc_runner else []),
        env = env,
        deps = deps,
    )
    py_binary(
        name = name + "_sweep",
        testonly = True,
        srcs = [Label(":sweep.py")],
        data = compiler,
        env = env,
        main = Label(":sweep.py"),
        tags = ["manual"],
        deps = deps + ["@torch_sdk//:tqdm"],
    )
