import errno
import logging
import sys

import pytest

from pipeline.cli import run_command

INVALID = (errno.EINVAL, "Invalid argument")


class PagingFileTooSmall(OSError):
    winerror = 1455


@pytest.mark.parametrize(
    ("platform", "error", "status"),
    [
        ("win32", OSError(*INVALID), 141),
        ("win32", OSError(*INVALID, "a?.png"), "Error: [Errno 22] Invalid argument: 'a?.png'"),
        ("win32", PagingFileTooSmall(*INVALID), "Error: [Errno 22] Invalid argument"),
        ("linux", OSError(*INVALID), "Error: [Errno 22] Invalid argument"),
    ],
)
def test_a_closed_pipe_on_windows_is_told_from_other_errors(
    monkeypatch, tmp_path, platform, error, status
):
    def main():
        raise error

    with (
        (tmp_path / "output").open("w", encoding="utf-8") as output,
        monkeypatch.context() as patch,
        pytest.raises(SystemExit) as ended,
    ):
        patch.setattr(logging, "getLogger", logging.Logger)  # the real ones stay as they are
        for name, value in (("stdout", output), ("stderr", output), ("platform", platform)):
            patch.setattr(sys, name, value)
        run_command(main)
    assert ended.value.code == status
