import errno
import json
import subprocess
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import psutil
import pytest

from pipeline.errors import ModelUnavailable, StorageError
from pipeline.sources import files
from tests.support.plain_openvino import plain_logits
from tests.support.recipes import FAMILIES, PROJECT, RECIPES
from tests.support.reference import reference_logits

IDS = np.random.default_rng(0).integers(3, 400, 130).tolist()  # past LongRoPE's switch


@pytest.mark.parametrize("family", FAMILIES)
def test_the_exporter_keeps_everything_but_the_cap_on_attention(tiny, family):
    model = tiny(family)
    exported = plain_logits(model.ir, IDS)
    if RECIPES[family].tiny.get("attn_logit_softcapping"):
        # The rewrite puts the cap back. If an exporter starts to keep it, that must stop.
        assert np.abs(exported - reference_logits(model.checkpoint, IDS)).max() > 1
        expected = reference_logits(model.checkpoint, IDS, attn_logit_softcapping=None)
    else:
        expected = reference_logits(model.checkpoint, IDS)
    np.testing.assert_allclose(exported, expected, atol=1e-3)


def test_only_the_listed_shards_are_needed(tmp_path):
    shards = ["model-1.safetensors", "model-2.safetensors"]
    index = {"weight_map": {"a": shards[1], "b": shards[0], "c": shards[1]}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    names = {
        *shards,
        "model.safetensors.index.json",
        "consolidated.safetensors",
        "pytorch_model.bin",
    }
    assert files.description_files(names) == ["model.safetensors.index.json"]
    assert files.weight_files(tmp_path, names) == shards


@pytest.mark.slow
def test_absent_weights_are_not_filled_in_at_random(get, checkpoint, store):
    config = files.read_settings(checkpoint / "config.json") | {"num_hidden_layers": 3}
    (checkpoint / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(ModelUnavailable, match="lack some of the weights"):
        get(checkpoint)
    assert store.entries() == []


def test_a_killed_export_leaves_no_child_and_no_entry(get, checkpoint, store, exports):
    program = """if True:
        import sys
        from pipeline.sources import obtain
        from pipeline.store import Store
        obtain(sys.argv[1], weights=None, int4_groups=(), store=Store(sys.argv[2]))
    """
    command = [sys.executable, "-c", program, checkpoint, store.root]
    with subprocess.Popen(command, cwd=PROJECT, stderr=subprocess.PIPE) as parent:
        while not (list(store.root.glob(".partial/*")) and psutil.Process(parent.pid).children()):
            assert parent.poll() is None
            time.sleep(0.02)
        parent.kill()
        assert b"Loading" not in parent.stderr.read()  # returns when the child has gone too
    assert store.entries() == []
    assert get(checkpoint).graph.is_file()
    assert not list(store.root.glob(".partial/*"))


def test_a_disk_that_fills_during_a_download_is_explained(get, tmp_path, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename="config.json")])
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fill)
    with pytest.raises(StorageError, match=r"is full.*HF_HOME"):
        get("test/tiny")
