"""python -m pipeline.doctor"""

import json
import shutil
import subprocess
import sys

import pytest

import kvcopy
from pipeline.doctor import diagnosis, display
from pipeline.doctor.__main__ import main
from pipeline.errors import InvalidInput
from pipeline.store import Store
from tests.npu.faults import FAULTS, inject
from tests.npu.helpers import LABEL

pytestmark = pytest.mark.slow


@pytest.fixture
def doctor(tiny, cache, monkeypatch, capsys):
    """Runs the command on the cache's model, and gives its status and output."""

    def run(*arguments):
        options = ["--model", tiny("llama", "int8").ir, "--cache-dir", cache]
        options += ["--max-context", 128, "--prefill-rows", 32]
        monkeypatch.setattr(sys, "argv", ["doctor", *map(str, [*options, *arguments])])
        return main(), capsys.readouterr().out

    return run


def test_it_checks_and_times_the_model(doctor, cache):
    status, text = doctor("--property", "NPUW_DEVICES=CPU")
    assert status == 0
    assert all(part in text for part in (str(cache), LABEL, "passed", "tokens/s", "openvino"))
    assert all(f"--device {device} " in text for device in ("NPU", "NPU+CPU", "CPU"))
    assert "Recommended" in text


def test_json_has_figures_to_tune_by_and_nothing_of_the_user(doctor, tiny, cache, monkeypatch):
    monkeypatch.setenv("LOGNAME", "marguerite")
    model = cache.parent / "marguerite's diary"
    shutil.copytree(tiny("llama", "int8").ir, model)
    status, text = doctor("--property", "NPUW_DEVICES=CPU", "--json", "--model", model)
    report = json.loads(text)
    assert not any(word in text for word in ("marguerite", "diary", str(cache.parent), "cach\\u"))
    turns = {device: timing["turn_seconds"] for device, timing in report["timings"].items()}
    assert (status, turns.keys()) == (0, {"NPU", "NPU+CPU", "CPU"})
    assert turns[report["recommended"]] == min(turns.values())
    npu = report["model"]["npu"]
    models = [model for window in npu["windows"] for model in window["models"]]
    assert [(each["rows"], each["slots"]) for each in models] == [
        (8, 128),
        (32, 128),
        (8, 192),
        (32, 192),
    ]
    assert all(each["compile_seconds"] > 0 < each["call_seconds"] for each in models)
    assert npu["properties"]["decode"]["NPUW_FOLD"] == "YES"


def test_a_failed_check_fails_the_command_until_it_passes(doctor, monkeypatch):
    message = FAULTS["stale rows"][-1]
    with monkeypatch.context() as patch:
        inject(patch, "stale rows")
        status, text = doctor("--property", "NPUW_DEVICES=CPU", "--json")
    model = json.loads(text)["model"]
    assert (status, model["device"], message in model["device_reason"]) == (1, "CPU", True)
    assert model["timing"]["tokens_per_second"] > 0
    assert doctor("--property", "NPUW_DEVICES=CPU", "--compile")[0] == 0


def test_after_compiling_ahead_nothing_is_added_to_the_cache(doctor, tmp_path):
    def entries():
        return {entry.path: entry.kind for entry in Store(tmp_path / "new").entries()}

    options = "--device", "CPU", "--cache-dir", tmp_path / "new", "--no-speculate"
    assert "not kept" in doctor(*options, "--compile")[1]
    ahead = entries()
    assert {"graphs", "probes"} <= set(ahead.values())
    assert "compiled" not in ahead.values()
    doctor(*options)
    assert entries() == ahead


@pytest.mark.parametrize(
    ("windows", "text"),
    [
        ((1024, 2048, 4096, 5056), "1,024 / 2,048 / 4,096 / 5,056"),
        (range(256, 32769, 256), "256 to 32,768, in steps of 256"),
    ],
)
def test_the_line_of_windows_is_short(doctor, windows, text):
    model = json.loads(doctor("--device", "CPU", "--compile", "--json")[1])["model"]
    lines = display.model_lines(model | {"windows": windows})
    assert ["Windows", text] in [line.split(maxsplit=1) for line in lines]


def test_a_model_is_listed_and_removed(doctor, cache):
    Store(cache).fetch("exports", 1, lambda folder: None, label="tiny-llama-2, int8")
    entries = json.loads(doctor("--list", "--json")[1])["entries"]
    assert {"graphs", "compiled", "probes", "verdicts"} < {entry["kind"] for entry in entries}
    with pytest.raises(InvalidInput, match="nothing named 'tiny'"):
        doctor("--remove", "tiny")
    doctor("--remove", "tiny-llama")
    (left,) = Store(cache).entries()
    assert left.label in doctor("--remove", left.path.name)[1]
    assert not Store(cache).entries()


def test_json_has_the_error_of_a_wrong_cache_limit(doctor, monkeypatch, capsys):
    monkeypatch.setenv("PIPELINE_CACHE_LIMIT_GB", "lots")
    with pytest.raises(InvalidInput):
        doctor("--list", "--json")
    assert "lots" in json.loads(capsys.readouterr().out)["error"]


def test_json_is_whole_even_when_the_model_fails(tmp_path):
    command = [sys.executable, "-m", "pipeline.doctor", "--json", "--model", tmp_path]
    run = subprocess.run(command, capture_output=True, encoding="utf-8")
    report = json.loads(run.stdout)
    assert (run.returncode, run.stderr) == (
        1,
        f"Error: {report['error']}\n".replace("<local>", str(tmp_path)),
    )
    assert str(tmp_path) not in run.stdout
    assert "CPU" in report["devices"]
    assert report["copy_backend"] == kvcopy.backend()
    assert (report["npu"] is None) != (report["no_npu_cause"] is None)


def test_the_cause_follows_each_step_of_a_linux_set_up(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert "WSL" in diagnosis.likely_cause(tmp_path)
    monkeypatch.setattr("platform.release", lambda: "6.14.0")
    assert "PCI bus has none" in diagnosis.likely_cause(tmp_path)

    (device := tmp_path / "sys/bus/pci/devices/npu").mkdir(parents=True)
    (device / "vendor").write_bytes(b"0x8086\n")
    (device / "class").write_bytes(b"0x120000\n")
    assert "modprobe" in diagnosis.likely_cause(tmp_path)
    (device / "driver").mkdir()
    assert "container" in diagnosis.likely_cause(tmp_path)
    (tmp_path / "dev/accel/accel0").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda *arguments: False)
        assert "permission" in diagnosis.likely_cause(tmp_path)
    monkeypatch.setattr(diagnosis, "_LIBRARIES", {"absent.so": "the driver"})
    assert "Install the driver" in diagnosis.likely_cause(tmp_path)
    monkeypatch.setattr(diagnosis, "_LIBRARIES", {})
    assert "too old" in diagnosis.likely_cause(tmp_path)
