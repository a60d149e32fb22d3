"""Short names for keys, and hashes of files that are remembered until the files change."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path


def digest(key: object) -> str:
    """A short name for a JSON-able key. Windows limits the length of a path."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


def remembered_hash(file: Path, memos: Path) -> str:
    memo = memos / digest(str(file.resolve()))
    stamp = _change_stamp(file)
    with suppress(OSError, ValueError):
        known_stamp, known_hash = json.loads(memo.read_bytes())
        if known_stamp == stamp:
            return known_hash
    settled = _has_settled(file)
    with file.open("rb") as stream:
        content_hash = hashlib.file_digest(stream, "sha256").hexdigest()
    if settled:
        with suppress(OSError):  # a memo that is missing or cut short only costs time
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps([stamp, content_hash]), encoding="utf-8")
    return content_hash


def quick_stamp(file: Path, memos: Path) -> str:
    """Changes whenever the file does, without reading it in full. A copy gets another."""
    return _change_stamp(file) if _has_settled(file) else remembered_hash(file, memos)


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
