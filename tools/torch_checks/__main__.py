"""Runs pytest as Bazel expects of a test: `python -m torch_checks PYTEST_ARGUMENT...`."""

import os
import sys

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

import pytest

# A consumer's own pytest settings and conftest.py files are not meant for these tests.
arguments = ["-c", os.devnull, "--rootdir=.", "--noconftest", "-p", "no:cacheprovider"]
arguments += ["--import-mode=importlib", "-v", "-rs", "--no-header"]
if report := os.environ.get("XML_OUTPUT_FILE"):
    arguments.append(f"--junitxml={report}")
if pattern := os.environ.get("TESTBRIDGE_TEST_ONLY"):
    arguments += ["-k", pattern]
sys.exit(pytest.main([*arguments, *sys.argv[1:]]))
