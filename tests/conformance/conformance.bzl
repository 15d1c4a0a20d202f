"""The tests that every back end for the CPU must pass, in this workspace or in another."""

load("//tests/support:pytest_test.bzl", "pytest_test", "python_binary")

def conformance_suite(name, backend, operators = 3, random_models = 2, **kwargs):
    """Declares the test `<name>_test`, and `<name>_sweep`, which tries every operator and is manual.

    The manual `<name>_test_slow` has the graphs that take minutes to compile.

    All files of tests share one target, since most of a compiler's time goes into its first build.

    Args:
        name: The start of the targets' names.
        backend: The label of a `torch_backend`.
        operators: How many of PyTorch's operators the test draws.
        random_models: How many random models the test draws.
        **kwargs: Common attributes of tests.
    """
    pytest_test(
        name = name + "_test",
        timeout = "long",
        # The operators come first, since they fork, and a back end's threads do not survive that.
        srcs = [Label(":" + each + "_test.py") for each in ["operators", "numbers", "calls", "signatures", "control_flow", "decompositions", "state", "random_models"]],
        backend = backend,
        env = {"OPERATORS": str(operators), "RANDOM_MODELS": str(random_models)},
        has_slow_tests = True,
        deps = [Label(":conformance")],
        **kwargs
    )
    python_binary(
        name = name + "_sweep",
        testonly = True,
        arguments = ["-m", "sweep"],
        backend = backend,
        library = Label(":conformance"),
        tags = ["manual"],
    )
