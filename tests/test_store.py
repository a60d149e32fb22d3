import errno
import gc
import hashlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from random import Random

import pytest

from pipeline.errors import InvalidInput, StorageError
from pipeline.store import Store
from tests.support.recipes import PROJECT


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "mon caché [1]")


class Builder:
    def __init__(self, size=1000):
        self.size, self.calls = size, 0

    def __call__(self, folder):
        self.calls += 1
        (folder / "inner").mkdir()
        (folder / "inner" / "blob").write_bytes(b"x" * self.size)


def put(store, key, kind="compiled", size=1000):
    return store.fetch(kind, key, Builder(size), label=str(key))


def labels(store):
    return [entry.label for entry in store.entries()]


def test_an_entry_is_built_once_per_key(store):
    build = Builder()
    first = store.fetch("graphs", {"a": 1, "b": (2,)}, build, label="é")
    assert Store(store.root).fetch("graphs", {"b": [2], "a": 1}, build, label="é") == first
    assert build.calls == 1
    assert [(e.path, e.kind, e.label, e.size) for e in store.entries()] == [
        (first, "graphs", "é", 1000)
    ]
    assert put(store, {"a": 2, "b": [2]}, "graphs") != first


def test_the_root_comes_from_the_environment(pipeline_cache):
    assert Store().root == pipeline_cache


@pytest.mark.parametrize("name", ["inner/blob", ".entry.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 9)])
def test_a_damaged_entry_is_rebuilt(store, name, damage):
    damage(put(store, 1) / name)
    build = Builder()
    assert (store.fetch("compiled", 1, build, label="") / "inner/blob").stat().st_size == 1000
    assert build.calls == 1


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), StorageError, "is full"),
        (RuntimeError("basic_ios::clear: iostream error"), StorageError, "is full"),
        (PermissionError(errno.EACCES, "Permission denied"), StorageError, "permissions"),
        (InvalidInput("mine"), InvalidInput, "mine"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failed_build_leaves_nothing(store, failure, raised, message):
    def build(folder):
        Builder()(folder)
        raise failure

    with pytest.raises(raised, match=message):
        store.fetch("compiled", 1, build, label="")
    assert not list(store.root.rglob("blob"))
    assert put(store, 1).is_dir()


def test_a_root_that_is_a_file_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="PIPELINE_CACHE"):
        put(Store(tmp_path / "file"), 1)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows guesses the home of any name")
def test_a_root_in_an_unknown_home_is_explained():
    with pytest.raises(InvalidInput, match="~no-such-user"):
        Store("~no-such-user/cache")


def test_a_build_is_swept_once_its_process_is_killed_and_not_before(store):
    program = """if True:
        import sys
        from pipeline.store import Store
        def build(folder):
            (folder / "half").touch()
            print("building", flush=True)
            sys.stdin.read()
        Store(sys.argv[1]).fetch("exports", "slow", build, label="slow")
    """
    command = [sys.executable, "-c", program, store.root]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=PROJECT, **pipes) as other:
        assert other.stdout.readline().strip() == b"building"
        put(store, 1)
        assert list(store.root.rglob("half"))
        other.kill()
    assert store.find("exports", "slow") is None
    put(store, "slow", "exports")
    assert not list(store.root.rglob("half"))


def test_racing_fetches_share_one_build(store):
    build, start = Builder(), threading.Barrier(4)

    def slowly(folder):
        time.sleep(0.1)
        build(folder)

    def fetch(_):
        start.wait()
        return Store(store.root).fetch("compiled", 1, slowly, label="")

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(fetch, range(4)))) == 1
    assert build.calls == 1


def test_the_least_recently_used_goes_first_and_exports_stay(store):
    earlier, store.limit_bytes = Store(store.root), 2500
    put(earlier, "export", "exports", size=9000)
    for age, key in enumerate("ab"):
        os.utime(put(earlier, key) / ".entry.json", (age, age))
    put(earlier, "a")
    earlier.release()
    put(store, "c")
    assert sorted(labels(store)) == ["a", "c", "export"]


def test_what_a_store_has_handed_out_outlives_any_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_CACHE_LIMIT_GB", "0")
    store = Store(tmp_path)
    earlier = Store(tmp_path)
    for key in ("old", "found", "fetched"):
        put(earlier, key)
    del earlier
    store.find("compiled", "found")
    put(store, "fetched")
    put(store, "built")

    def build(folder):
        Builder()(folder)
        put(store, "graph", "graphs")

    store.fetch("compiled", "new", build, label="new")
    assert sorted(labels(store)) == ["built", "fetched", "found", "graph", "new"]


def test_what_another_process_uses_stays_until_that_ends(store):
    program = """if True:
        import sys
        from pipeline.store import Store
        store = Store(sys.argv[1])
        print(store.find("compiled", "used").name, flush=True)
        sys.stdin.read()
    """
    used, store.limit_bytes = put(Store(store.root), "used"), 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, store.root], **pipes) as other:
        assert other.stdout.readline().strip().decode() == used.name
        put(store, "new")
        assert not store.remove(used)
        assert (used / "inner/blob").exists()
        other.kill()
    put(store, "newer")
    assert not used.exists()


def test_racing_builds_and_evictions_hand_out_only_whole_folders(store):
    def work(seed):
        for key in Random(seed).choices(range(4), k=40):
            own = Store(store.root)
            own.limit_bytes = 0
            folder = put(own, key)
            put(own, key + 1)
            assert (folder / "inner/blob").read_bytes() == b"x" * 1000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("size", [9000, 3 << 20])
def test_a_zeroed_page_is_noticed(store, size):
    blob = put(store, 1, size=size) / "inner/blob"
    time.sleep(0.1)
    assert store.find("compiled", 1)
    before = blob.stat()
    with blob.open("rb+") as stream:
        stream.seek(4096)
        stream.write(bytes(4096))
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (put(store, 1, size=size) / "inner/blob").read_bytes() == b"x" * size


def test_a_warm_start_reads_a_large_file_only_once_a_week(store, monkeypatch):
    put(store, 1, size=3 << 20)
    time.sleep(0.1)
    store.find("compiled", 1)
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: hashlib.sha256(b"a failing disk"))
    assert store.find("compiled", 1)
    for memo in store.root.glob(".hashes/*"):
        os.utime(memo, (time.time() - 8 * 24 * 3600,) * 2)
    assert not store.find("compiled", 1)


def test_a_cache_that_cannot_be_written_stops_only_slow_work(tmp_path):
    (tmp_path / "file").touch()
    store, made = Store(tmp_path / "file"), []
    assert store.remember("probes", 1, lambda: made.append(1) or b"found", label="") == b"found"
    assert made == [1]
    folder = put(store, 1, "graphs")
    assert (folder / "inner/blob").exists()
    del store
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize("limit", ["lots", "-1", "nan"])
def test_a_bad_limit_is_refused(monkeypatch, limit):
    monkeypatch.setenv("PIPELINE_CACHE_LIMIT_GB", limit)
    with pytest.raises(InvalidInput, match="PIPELINE_CACHE_LIMIT_GB"):
        Store()


def test_an_entry_that_cannot_be_removed_stays_whole(store, monkeypatch):
    mapped, rename = put(Store(store.root), "mapped"), Path.rename

    def as_on_windows(path, target):
        if path == mapped:
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", as_on_windows)
    store.limit_bytes = 0
    store.remove(mapped)
    put(store, "other")
    assert store.find("compiled", "mapped") == mapped


def test_only_entries_can_be_removed(store, tmp_path):
    store.remove(put(store, 1))
    assert not list(store.root.rglob("blob"))
    with pytest.raises(InvalidInput):
        store.remove(tmp_path)


def test_a_hash_is_remembered_until_the_file_changes(store, tmp_path, monkeypatch):
    file, content = tmp_path / "weights", bytearray(1 << 20)
    file.write_bytes(content)
    time.sleep(0.1)
    assert store.content_hash(file) == hashlib.sha256(content).hexdigest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert Store(store.root).content_hash(file) == hashlib.sha256(content).hexdigest()

    before = file.stat()
    for position in (0, 5000, 5001):  # the same size and modification time, in quick succession
        content[position] = 1
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert store.content_hash(file) == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(("winerror", "attempts"), [(32, 3), (None, 1)])
def test_a_folder_that_a_virus_scanner_holds_is_renamed_again(
    tmp_path, monkeypatch, winerror, attempts
):
    tried, replace = [], Path.replace

    def locked_twice(source, target):
        if source.is_dir() and tried.append(source) is None and len(tried) <= 2:
            error = PermissionError(errno.EACCES, "in use")
            error.winerror = winerror
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", locked_twice)
    with nullcontext() if winerror else pytest.raises(StorageError, match="in use"):
        folder = Store(tmp_path).fetch("compiled", 1, lambda f: (f / "a").touch(), label="a")
        assert (folder / "a").exists()
    assert len(tried) == attempts
