# This repository builds with Bzlmod. A consumer's WORKSPACE calls //rules:repositories.bzl.
workspace(name = "rules_torch_export")
