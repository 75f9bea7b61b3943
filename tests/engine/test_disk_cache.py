"""The disk cache's store: private, atomic, checksummed and bounded, and never a cause of errors."""

import errno
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitgrad as jg
from jitgrad.engine import disk_cache
from jitgrad.settings import Options
from tests.cpu.kernels import run_script


@pytest.fixture
def folder(tmp_path):
    with jg.options(cache_dir=tmp_path / "deep" / "cache"):
        yield tmp_path / "deep" / "cache"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A file that stands for the compiler's source. The digest is taken afresh at each use."""
    path = tmp_path / "package" / "passes.py"
    path.parent.mkdir()
    path.write_text("unroll = 1")
    monkeypatch.setattr(disk_cache, "_PACKAGE", str(path.parent))
    monkeypatch.setattr(disk_cache, "_IMPORTED_AT", float("inf"))
    monkeypatch.setattr(disk_cache, "_compiler_digest", disk_cache._compiler_digest.__wrapped__)
    return path


def entries(folder):
    return sorted(folder.glob("*.entry"))


def test_what_is_written_is_read(folder):
    assert disk_cache.read(b"key") is None and not folder.exists()
    for data in (b"first", b"", bytes(range(256)) * 1000):
        disk_cache.write(b"key", data)
        assert (disk_cache.read(b"key"), disk_cache.read(b"other")) == (data, None)
    assert len(entries(folder)) == 1


def test_the_folder_and_its_files_are_private(folder):
    disk_cache.write(b"key", b"data")
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_refused(folder, mode):
    disk_cache.write(b"key", b"data")
    folder.chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        assert disk_cache.read(b"key") is None
        disk_cache.write(b"other", b"data")
    assert len(caught) == len(entries(folder)) == 1


def test_an_entry_that_others_can_write_to_is_a_miss(folder):
    disk_cache.write(b"key", b"data")
    entries(folder)[0].chmod(0o666)
    assert disk_cache.read(b"key") is None


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(folder, damage):
    disk_cache.write(b"key", b"data")
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read(b"key") is None
    disk_cache.write(b"key", b"data")
    assert disk_cache.read(b"key") == b"data"


def test_an_entry_under_another_name_is_a_miss(folder):
    disk_cache.write(b"one", b"1")
    disk_cache.write(b"two", b"2")
    first, second = entries(folder)
    first.replace(second)
    assert disk_cache.read(b"one") is disk_cache.read(b"two") is None


def test_a_file_in_place_of_the_folder_is_no_error(folder):
    folder.parent.write_text("")
    disk_cache.write(b"key", b"data")
    assert disk_cache.read(b"key") is None


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    disk_cache.write(b"key", b"data")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    disk_cache.write(b"key", b"changed")
    assert disk_cache.read(b"key") == b"data"


def test_a_full_disk_leaves_nothing_half_written(folder):
    run_script(f"""
        import resource
        from jitgrad.engine import disk_cache
        from jitgrad.settings import Options

        options = Options(cache_dir={str(folder)!r})
        disk_cache.write(b"key", b"data", options)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        disk_cache.write(b"key", bytes(100_000), options)
        assert disk_cache.read(b"key", options) == b"data"
    """)
    assert not list(folder.glob("*.partial"))


def test_readers_see_whole_entries_while_others_write(folder):
    options, values = Options(cache_dir=folder), [bytes([n]) * 50_000 for n in range(4)]

    def churn(value):
        return all(
            disk_cache.write(b"key", value, options) or disk_cache.read(b"key", options) in values for _ in range(50)
        )

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(churn, values))


def test_the_entries_unused_for_longest_go_and_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", limit := 64 * 4096)
    disk_cache.write(b"used", b"data")
    (folder / "notes.entry").write_text("the user's own")
    for number in range(200):
        disk_cache.write(b"%d" % number, bytes(5000))
        assert disk_cache.read(b"used")
        for entry in folder.glob("?" * 64 + ".entry"):  # file times tick too slowly to tell these apart
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        assert sum(entry.stat().st_size for entry in entries(folder)) <= limit
    assert disk_cache.read(b"199") and disk_cache.read(b"180") and not disk_cache.read(b"100")
    assert (folder / "notes.entry").exists()
    disk_cache.write(b"huge", bytes(limit))
    assert disk_cache.read(b"199") and not disk_cache.read(b"huge")


def test_another_compiler_has_other_entries(folder, source, monkeypatch):
    disk_cache.write(b"key", b"data")
    source.write_text("unroll = 2")
    assert disk_cache.read(b"key") is None
    source.write_text("unroll = 1")
    assert disk_cache.read(b"key") == b"data"
    monkeypatch.setattr(disk_cache, "LLVMLITE_VERSION", "0.0")
    assert disk_cache.read(b"key") is None


def test_source_that_changed_after_the_import_turns_the_cache_off(folder, source, monkeypatch):
    monkeypatch.setattr(disk_cache, "_IMPORTED_AT", time.time() - 60)
    disk_cache.write(b"key", b"data")
    assert not entries(folder)


def test_where_the_folder_lies(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative/and/so/ignored")
    assert disk_cache.folder_of(Options()).startswith(str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    assert disk_cache.folder_of(Options()) == str(tmp_path / "caches" / "jitgrad")
    assert disk_cache.folder_of(Options(cache_dir="~/kernels")) == str(tmp_path / "kernels")
    with pytest.raises(ValueError, match="cache_dir must be a path"):
        Options(cache_dir=3)


def test_the_cache_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jg.options(cache_dir="off"):
        disk_cache.write(b"key", b"data")
        assert disk_cache.read(b"key") is None
    assert not list(tmp_path.iterdir())
