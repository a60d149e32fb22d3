"""``static-llm models``, and short names."""

import json
import shutil
import sys

import pytest

from pipeline import InvalidInput, ModelUnavailable, StaticLLMPipeline
from pipeline.models.__main__ import main
from pipeline.sources.recommended import RECOMMENDED
from tests.support.on_disk import downloaded, pulled


@pytest.fixture
def models(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["models", f"--cache-dir={store.root}", *arguments])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    return run


def test_each_model_has_one_row_and_can_be_removed(models, tiny, ir, get, store, tmp_path, exports):
    hub, short = tmp_path / "hub", RECOMMENDED["smollm2-360m"].hub_id
    repository = downloaded(hub, short, *tiny("llama").checkpoint.iterdir())
    assert get("SmolLM2-360M").name == get(short, "fp16").name == short
    files = [tmp_path / f"tiny-{kind}.gguf" for kind in ("Q4_K_M", "Q8_0")]
    for file in files:
        file.write_bytes(b"GGUF" * 250)
    downloaded(hub, "owner/tiny-GGUF", *files)
    twin = downloaded(hub, "twin/tiny-GGUF") / "snapshots" / ("0" * 40) / files[0].name
    twin.symlink_to(next(hub.glob("*owner--tiny*/blobs/*Q4*")))  # the Hub shares equal files
    get(checkpoint := shutil.copytree(tiny("qwen3").checkpoint, tmp_path / "tiny"))
    blob = pulled(tmp_path / "ollama", "tiny", "latest", files[0])
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}', "utf-8")
    downloaded(
        hub, "owner/encoder", tmp_path / "config.json", *tiny("llama").checkpoint.glob("[mt]o*")
    )
    StaticLLMPipeline(ir, "CPU", cache_dir=store.root).close()
    store.release()

    def rows():
        return {row["name"]: row for row in json.loads(models("--json"))["on_disk"]}

    names = [
        short,
        "owner/tiny-GGUF:Q4_K_M",
        "owner/tiny-GGUF:Q8_0",
        "tiny:latest",
        "twin/tiny-GGUF:Q4_K_M",
        str(checkpoint),
        ir.name,
    ]
    assert list(rows()) == names
    assert rows()[short]["cache_bytes"] > 2 * (ir / "openvino_model.bin").stat().st_size
    assert all(name in models() for name in (*names, *RECOMMENDED))

    assert "ollama rm" in models("--remove", "tiny")
    for name in ("smollm2-360m", names[1], ir.name):
        assert "Freed" in models("--remove", name)
    assert list(rows()) == names[2:6] and twin.exists()
    assert blob.exists() and (ir / "openvino_model.bin").exists()
    assert not list(repository.glob("blobs/model.safetensors*"))
    with pytest.raises(InvalidInput, match="no model"):
        models("--remove", "owner")


def test_downloads_can_be_turned_off(models):
    for name in ("qwen3-8b", "owner/absent:Q4_K_M"):
        with pytest.raises(ModelUnavailable, match="downloads are turned off"):
            StaticLLMPipeline(name, "CPU", download=False)
