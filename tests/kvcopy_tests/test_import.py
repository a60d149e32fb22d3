"""Importing kvcopy sends no usage event, and leaves the sender importable."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvcopy


@pytest.mark.parametrize(("module", "sends"), [("openvino", True), ("kvcopy", False)])
def test_usage_events(tmp_path, module, sends):
    sender = tmp_path / "openvino_telemetry"
    sender.mkdir()
    (sender / "backend.py").write_text("backend_ga4 = None", encoding="utf-8")
    (sender / "__init__.py").write_text(
        "class Telemetry:\n"
        "    def __init__(self, **options): pass\n"
        "    def send_event(self, *event): print('sent')\n",
        encoding="utf-8",
    )
    result = subprocess.run(
        [sys.executable, "-c", f"import {module}, openvino_telemetry"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(kvcopy.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert ("sent" in result.stdout) == sends
