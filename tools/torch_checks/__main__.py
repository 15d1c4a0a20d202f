"""Runs pytest as Bazel expects of a test: `python -m torch_checks PYTEST_ARGUMENT...`."""

import gc
import os
import sys

import pytest

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
# torch makes millions of objects that live long, which the collector would scan again and again.
gc.set_threshold(100_000, 20, 20)

# A consumer's own pytest settings and conftest.py files are not meant for these tests.
arguments = ["-c", os.devnull, "--rootdir=.", "--noconftest", "-p", "no:cacheprovider"]
arguments += ["--import-mode=importlib", "-v", "-rs", "--no-header"]
# The first would turn on torch's trace logs, and the second collects garbage five times over.
arguments += ["-p", "no:logging", "-p", "no:unraisableexception"]
if report := os.environ.get("XML_OUTPUT_FILE"):
    arguments.append(f"--junitxml={report}")
if pattern := os.environ.get("TESTBRIDGE_TEST_ONLY"):
    arguments += ["-k", pattern]
status = pytest.main([*arguments, *sys.argv[1:]])
gc.freeze()
sys.exit(status)
