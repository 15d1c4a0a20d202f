"""Entries of the download cache are created atomically, and only once."""

import concurrent.futures
import multiprocessing
import os
import signal
import time

import pytest

from torch_provision import cache, housekeeping
from torch_provision.host import ProvisionError


def write_whole(folder):
    (folder / "whole").touch()


def test_a_killed_install_is_redone(tmp_path):
    def die_half_way(folder):
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.Process(target=cache.ensure, args=(tmp_path / "entry", die_half_way))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (tmp_path / "entry").exists()
    cache.ensure(tmp_path / "entry", write_whole)
    assert (tmp_path / "entry" / "whole").exists() and not list(tmp_path.rglob("half"))


def test_installs_that_start_together_run_once(tmp_path):
    runs = []

    def slowly(folder):
        runs.append(folder)
        time.sleep(0.2)
        write_whole(folder)

    def install(_):
        return (cache.ensure(tmp_path / "entry", slowly) / "whole").exists()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(install, range(4)))
    assert len(runs) == 1


def test_an_unwritable_cache_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ProvisionError, match="TORCH_EXPORT_CACHE"):
        cache.ensure(tmp_path / "file" / "entry", write_whole)


def test_pruning_keeps_what_any_current_lock_uses(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_EXPORT_CACHE", str(root := tmp_path / "cache"))
    entries = {}
    for name, text in {"kept": "a", "twin": "a", "edited": "b", "deleted": "c"}.items():
        (tmp_path / name).write_text(text)
        entries[name] = cache.ensure(cache.location("sdk", tmp_path / name), write_whole)
    (tmp_path / "edited").write_text("d")
    for name in "deleted", "twin":
        (tmp_path / name).unlink()
    for name in "uv", "notes-0123456789abcdef":
        (root / name).mkdir()
    housekeeping.main([])
    assert f"unused     {entries['edited'].name}" in capsys.readouterr().out
    assert entries["edited"].exists()
    housekeeping.main(["--prune"])
    assert {x.name for x in root.iterdir()} == {
        entries["kept"].name,
        "notes-0123456789abcdef",
        "work",
    }
    assert len(list(root.rglob("whole"))) == 1


def test_nothing_is_pruned_during_an_install(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXPORT_CACHE", str(tmp_path))
    with pytest.raises(ProvisionError, match="is being installed"):
        cache.ensure(cache.location("sdk", "text"), lambda _: housekeeping.main(["--prune"]))
