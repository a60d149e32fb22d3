"""Turns a failed write into a message that says what to do."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import StorageError

_NEARLY_FULL_BYTES = 8 << 20


@contextmanager
def explaining_failures(root: Path) -> Iterator[None]:
    elsewhere = "or choose another folder with PIPELINE_CACHE or --cache-dir."
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if is_disk_full(error, root):
            raise StorageError(
                f"The disk that holds {root} is full. Free some space, {elsewhere}"
            ) from error
        if isinstance(error, OSError):
            raise StorageError(
                f"Cannot write to the cache in {root} ({error}). Check its permissions "
                f"and close programs that use it, {elsewhere}"
            ) from error
        raise


def is_disk_full(error: BaseException, folder: Path) -> bool:
    """Native libraries report a failed write without its errno, so look for other signs too."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    if "iostream" in str(error):  # from OpenVINO, which has by then deleted what it wrote
        return True
    return folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
