"""Installs Bazel, the SDK and the linters from their locks, with only python3 and pip."""
