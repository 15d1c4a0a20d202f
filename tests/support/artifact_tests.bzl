"""Tests artifacts from both languages."""

load("//rules:defs.bzl", "cc_artifact_test", "py_artifact_test")

# buildifier: disable=unnamed-macro
def artifact_tests(artifacts, **kwargs):
    """Declares the tests.

    Args:
        artifacts: Their names. One that ends in `package` has no C++ loader.
        **kwargs: For each test.

    Returns:
        The tests' names.
    """
    names = []
    for artifact in artifacts:
        for language, test in [("py", py_artifact_test), ("cc", cc_artifact_test)]:
            if language == "py" or not artifact.endswith("package"):
                names.append("{}_{}_test".format(artifact, language))
                test(name = names[-1], artifact = artifact, **kwargs)
    return names
