"""Bazel's persistent worker: a parent that never sees a model, and a child for each action."""
