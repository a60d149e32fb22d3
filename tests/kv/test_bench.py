import json
import sys

from scripts import bench_kv
from tests.kv.helpers import STABLE_MODEL


def test_every_part_of_the_benchmark_runs(tmp_path, monkeypatch):
    options = "--lengths 128 400 --restore-tokens 100 --fact-tokens 300 --facts 2 --rounds 1"
    places = ["--model", str(STABLE_MODEL), "--json", str(tmp_path / "results.json")]
    monkeypatch.setattr(sys, "argv", ["bench_kv.py", *options.split(), *places])
    bench_kv.main()
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert [row["length"] for row in results["speed"]] == [128, 128, 400, 400]
    assert [(row["cached_tokens"], row["same_reply"]) for row in results["restore"]] == [
        (99, True)
    ] * 2
    assert [row["kv"] for row in results["facts"]] == ["fp16", "int8"] * 2
