"""Tests tools/bazel and the locks without starting Bazel, which tests/end_to_end does."""

import re
import subprocess
from pathlib import Path

import pytest

from torch_provision import launcher
from torch_provision.host import ProvisionError

LOCKS = Path("tools/locks")


def test_bazelisk_passes_straight_through():
    command = ["tools/bazel", "[%s]", "build", "two words"]
    result = subprocess.run(command, env={"BAZEL_REAL": "/usr/bin/printf"}, capture_output=True)
    assert result.stdout == b"[build][two words]"


def test_bazelisk_would_choose_the_locked_bazel():
    version = Path(".bazelversion").read_text().strip()
    assert f"/bazel-{version}-" in (LOCKS / "conda/bazel_7.lock").read_text()


def test_an_unknown_source_of_modules_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_EXPORT_MODULES", "ubuntu")
    with pytest.raises(ProvisionError, match="debian or registry"):
        launcher.main(["version"])


def test_an_unknown_bazel_is_refused(monkeypatch):
    monkeypatch.setenv("USE_BAZEL_VERSION", "6.5.0")
    with pytest.raises(ProvisionError, match="7, 8 or 9"):
        launcher.main(["version"])


@pytest.mark.parametrize("lock", sorted(LOCKS.rglob("*.lock")), ids=str)
def test_locks_hold_hashes_and_no_addresses(lock):
    entries = [line for line in lock.read_text().replace("\\\n", "").splitlines() if line[0] != "#"]
    assert entries and all(re.search(r"\b[0-9a-f]{64}\b", entry) for entry in entries)
    assert "://" not in lock.read_text()


@pytest.mark.parametrize(
    "address", ["http://mirror.example/t/s3cret/get", "https://me:s3cret@mirror.example/conda"]
)
def test_a_message_shows_a_mirror_without_its_secret(address):
    message = str(ProvisionError(f"error sending request for url ({address}/linux-64/x.conda)"))
    assert "s3cret" not in message and "mirror.example" in message and "x.conda" in message
