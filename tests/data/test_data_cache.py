"""The on-disk store: reused, private, bounded, and never half-written."""

import errno
import os
import subprocess
import sys
from unittest import mock

import pytest

from torchsvm.data import DataError, loading, read_training_data
from torchsvm.data.store.files import StoreWriter

TEXT = "x,label\n1,a\n2,b\n3,a\n4,b\n"
# Prints once for each parse, and does `{then}` with the rows written but the store unfinished.
CHILD = """
import os, sys, time
from torchsvm.data import read_training_data
from torchsvm.data.store.files import StoreWriter
finish = StoreWriter.finish
def interrupted(*arguments, **notes):
    print("parsed", flush=True)
    {then}
    finish(*arguments, **notes)
StoreWriter.finish = interrupted
print(read_training_data(sys.argv[1])[0].load().x.sum())
"""


def start(path, then):
    command = [sys.executable, "-c", CHILD.format(then=then), path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def stores(cache):
    return {labels.parent for labels in cache.glob("*/*/labels")}


def test_a_file_is_parsed_again_only_when_it_changes(write, fit, cache):
    path = write(TEXT)
    with mock.patch.object(loading, "write_store", wraps=loading.write_store) as ingest:
        read_training_data(path, holdout=0.5, scale=True)
        fit(path)
        assert ingest.call_count == 1
        before = path.stat()
        os.utime(write(TEXT.replace("4", "9")), ns=(before.st_atime_ns, before.st_mtime_ns))
        assert fit(path).x.ravel().tolist() == [1, 2, 3, 9]
    assert len(stores(cache)) == 1


def test_a_damaged_store_is_rebuilt(write, fit, cache):
    path = write(TEXT)
    fit(path)
    (store,) = stores(cache)
    (store / "values").write_bytes(bytes(4))
    assert fit(path).x.ravel().tolist() == [1, 2, 3, 4]


def test_processes_that_start_together_parse_once(write):
    path = write(TEXT)
    children = [start(path, "time.sleep(0.5)") for _ in range(3)]
    printed = "".join(child.communicate()[0] for child in children)
    assert sorted(printed.split()) == ["10.0", "10.0", "10.0", "parsed"]


def test_a_killed_build_is_not_used_and_is_cleared_away(write, fit, cache):
    path = write(TEXT)
    child = start(path, "time.sleep(60)")
    assert child.stdout.readline() == "parsed\n"
    unfinished = stores(cache)
    child.kill()
    child.communicate()
    fit(write(TEXT, "other.csv"))
    assert not stores(cache) & unfinished
    assert fit(path).x.sum() == 10


def test_a_source_that_changes_while_it_is_read_is_refused(write, fit, cache):
    path = write(TEXT)
    with (
        mock.patch.object(
            StoreWriter, "finish", side_effect=lambda *_, **__: write(TEXT + "5,a\n")
        ),
        pytest.raises(DataError, match="changed while"),
    ):
        fit(path)
    assert not stores(cache)


def test_a_full_disk_or_an_unusable_folder_is_named(write, fit, cache):
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch.object(StoreWriter, "append", side_effect=full),
        pytest.raises(DataError, match=r"No space left on device.*cache_dir"),
    ):
        fit(write(TEXT))
    assert not stores(cache)
    with pytest.raises(DataError, match="cannot be written"):
        fit(write(TEXT), cache_dir=write("a file", "blocked"))


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_other_users_cannot_read_a_store(write, fit, cache):
    fit(write(TEXT))
    (store,) = stores(cache)
    assert [folder.stat().st_mode & 0o077 for folder in (store, store.parent)] == [0, 0]


def test_stale_and_old_stores_are_removed_but_open_ones_still_read(write, fit, cache, monkeypatch):
    gone = fit(write(TEXT, "gone.csv"))
    (cache.parent / "gone.csv").unlink()
    fit(write(TEXT, "old.csv"))
    (old,) = stores(cache)
    os.utime(old, (0, 0))
    fit(write(TEXT, "recent.csv"))
    assert old in stores(cache)
    monkeypatch.setenv("TORCHSVM_CACHE_GB", "0")
    fit(write(TEXT, "new.csv"))
    assert len(stores(cache) - {old}) == len(stores(cache)) == 2
    assert gone.rows.load().x.sum() == 10


def test_a_store_from_another_locale_does_not_stop_a_build(write, fit):
    fit(write(TEXT, "caf\N{LATIN SMALL LETTER E WITH ACUTE}.csv"))
    with mock.patch.dict(os.environ, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0"):
        assert start(write(TEXT), "pass").communicate()[0].split() == ["parsed", "10.0"]
