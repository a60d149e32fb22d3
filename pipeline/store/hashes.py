"""Short names for keys, and hashes of files that are remembered until the files change."""

import ast
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_WORTH_A_MEMO = 1 << 20  # bytes
_MEMO_SECONDS = 7 * 24 * 3600  # a failing disk changes a file without changing its status


def digest(key: object) -> str:
    """A short name for a JSON-able key. Windows limits the length of a path."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def remembered_hash(file: Path, memos: Path) -> str:
    def read() -> str:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    status = file.stat()
    if status.st_size < _WORTH_A_MEMO or not _has_settled(file):
        return read()
    # Not named after the path, which changes when a finished build is moved into place.
    return _memoised(memos / digest([status.st_dev, status.st_ino]), _change_stamp(file), read)


def code_hash(files: Iterable[Path], memos: Path) -> str:
    """A hash of the sources' syntax trees, so comments, docstrings and layout do not count."""
    sources = [file.read_text("utf-8") for file in sorted(files)]
    stamp = digest(sources)
    return _memoised(memos / stamp, stamp, lambda: digest(list(map(_syntax, sources))))


def quick_stamp(file: Path, memos: Path) -> str:
    """Changes whenever the file does, without reading it in full. A copy has another stamp."""
    return _change_stamp(file) if _has_settled(file) else remembered_hash(file, memos)


def _memoised(memo: Path, stamp: str, compute: Callable[[], str]) -> str:
    with suppress(OSError, ValueError):
        known_stamp, known_hash = json.loads(memo.read_bytes())
        if known_stamp == stamp and time.time() - memo.stat().st_mtime < _MEMO_SECONDS:
            return known_hash
    found = compute()
    with suppress(OSError):  # a memo that is missing or cut short only costs time
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps([stamp, found]), encoding="utf-8")
    return found


def _syntax(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(node):
                del node.body[0]
    return ast.dump(tree)


def _change_stamp(file: Path) -> str:
    """Changes whenever the file does.

    On Windows a copy over a file can keep every field of its status, hence the samples.
    """
    status = file.stat()
    samples = hashlib.sha256()
    with file.open("rb", buffering=0) as stream:
        for part in range(16):
            stream.seek(status.st_size * part // 16)
            samples.update(stream.read(4096))
    times = [status.st_mtime_ns, status.st_ctime_ns]
    return digest([status.st_size, status.st_ino, times, samples.hexdigest()])


def _has_settled(file: Path) -> bool:
    """Whether a further write would get a later time stamp: file systems' clocks are coarse."""
    status = file.stat()
    tick = 0.05 if status.st_mtime_ns % 10**9 else 2
    return all(abs(time.time() - changed) > tick for changed in (status.st_mtime, status.st_ctime))
