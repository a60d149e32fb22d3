"""Each case runs in a process of its own, because the Hub's client reads its settings once."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.sources.files import GRAPH
from pipeline.sources.ir import weight_format
from pipeline.sources.quantisation import quantise
from pipeline.store import Store
from tests.sources.first_release import as_first_release, name_llamas_class
from tests.support.gguf_files import written
from tests.support.hub import running_hub
from tests.support.plain_openvino import plain_logits
from tests.support.recipes import PROJECT

PROGRAM = """
import json, sys
from pipeline.errors import PipelineError
from pipeline.sources import obtain
from pipeline.store import Store
results = []
for model in sys.argv[2:]:
    try:
        files = obtain(model, weights=sys.argv[1] or None, int4_groups=(128,), store=Store())
        results.append(str(files.folder))
    except PipelineError as error:
        results.append(f"{type(error).__name__}: {error}")
heavy = {"huggingface_hub", "torch", "transformers"}
print(json.dumps([results, sorted(heavy & set(sys.modules))]))
"""

# Loaded by every Python process of a test, the exporting child included.
WATCHER = """
import os, sys
def watch(event, arguments):
    if event == "socket.getaddrinfo":
        address = arguments[:2]
    elif event == "socket.connect":
        address = arguments[1]
    else:
        return
    with open(os.environ["CONNECTIONS"], "a", encoding="utf-8") as log:
        print(f"http://{address[0]}:{address[1]}", file=log)
    if address[0] != "127.0.0.1":
        raise OSError("tests stay on the loopback interface")
sys.addaudithook(watch)
"""


class User:
    def __init__(self, home, hub):
        self.downloads, self._log = home / "hugging face", home / "connections"
        (home / "site").mkdir()
        (home / "site/sitecustomize.py").write_text(WATCHER, encoding="utf-8")
        self.home = home
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith("HF_") and not name.upper().endswith("_PROXY")
        } | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(self.downloads),
            "PIPELINE_CACHE": str(home / "mon caché"),
            "CONNECTIONS": str(self._log),
            "PYTHONPATH": os.pathsep.join([str(home / "site"), str(PROJECT)]),
        }

    def obtain(self, *models, weights="", **environment):
        self._log.write_bytes(b"")
        done = subprocess.run(
            [sys.executable, "-P", "-c", PROGRAM, weights, *models],
            env=self.environment | environment,
            cwd=self.home,
            capture_output=True,
        )
        self.stderr = done.stderr.decode(errors="replace")
        assert done.returncode == 0, self.stderr
        results, self.imported = json.loads(done.stdout)
        self.connections = set(self._log.read_text(encoding="utf-8").split())
        return results


@pytest.fixture
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


@pytest.mark.slow
def test_a_checkpoint_is_exported_once_and_then_needs_nothing(user, hub, tiny, tmp_path):
    model = tiny("llama", "int4", hidden_size=128)
    name_llamas_class(checkpoint := shutil.copytree(model.checkpoint, tmp_path / "published"))
    unwanted = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "modeling_x.py"], b"unwanted")
    hub.publish("test/tiny", checkpoint, **unwanted)
    (user.home / "transformers.py").write_text("raise SystemExit(3)", encoding="utf-8")

    [folder] = user.obtain("test/tiny", weights="int4")
    assert sorted(hub.downloaded) == sorted(file.name for file in model.checkpoint.iterdir())
    assert user.connections == {hub.url}
    assert user.imported == ["huggingface_hub"]
    assert "Weight Compression" in user.stderr
    assert weight_format(Path(folder, "openvino_model.xml")) == "int4"
    ids, fitted = list(range(3, 40)), tmp_path / "fitted"
    quantise(tiny("llama", hidden_size=128).ir / GRAPH, fitted / GRAPH, 128)
    np.testing.assert_array_equal(plain_logits(Path(folder), ids), plain_logits(fitted, ids))
    for name in ("tokenizer.json", "openvino_tokenizer.bin"):
        assert Path(folder, name).read_bytes() == (model.ir / name).read_bytes()

    assert user.obtain("test/tiny", weights="int4") == [folder]
    assert (user.connections, user.imported) == (set(), [])
    shutil.rmtree(user.downloads)
    assert user.obtain("test/tiny", weights="int4") == [folder]
    assert (user.connections, user.imported) == (set(), [])


def test_an_interrupted_download_of_an_ir_is_completed(user, hub, ir):
    hub.publish("test/ready", ir, **{"model.safetensors": b"unwanted"})
    hub.refusals["test/ready", "openvino_model.bin"] = (403, "Forbidden")
    assert user.obtain("test/ready")[0].startswith("ModelUnavailable")
    hub.refusals.clear()

    [folder] = user.obtain("test/ready")
    assert sorted(hub.downloaded) == sorted(file.name for file in ir.iterdir())
    np.testing.assert_array_equal(plain_logits(Path(folder), [5, 6]), plain_logits(ir, [5, 6]))
    assert user.obtain("test/ready") == [folder]
    assert (user.connections, user.imported) == (set(), [])


def test_a_template_that_another_tool_left_out_is_fetched(user, hub, ir):
    hub.publish("test/ready", ir)
    [folder] = user.obtain("test/ready")
    Path(folder, "chat_template.jinja").unlink()
    assert user.obtain("test/ready", HF_HUB_OFFLINE="1") == [folder]
    assert "may lack its chat template" in user.stderr
    hub.refusals["test/ready", "chat_template.jinja"] = (401, "GatedRepo")
    assert user.obtain("test/ready") == [folder]
    hub.refusals.clear()
    user.obtain("test/ready")
    assert Path(folder, "chat_template.jinja").is_file()


def test_the_hub_is_asked_only_once_about_a_model_without_a_template(user, hub, ir):
    (ir / "chat_template.jinja").unlink()
    hub.publish("test/base", ir)
    assert user.obtain("test/base") == user.obtain("test/base")
    assert (user.connections, user.imported) == (set(), [])


def test_a_first_release_export_is_mended_without_its_weights(user, hub, checkpoint, ir):
    as_first_release(checkpoint, ir, Store(user.environment["PIPELINE_CACHE"]), "test/tiny")
    hub.publish("test/tiny", checkpoint)
    [folder] = user.obtain("test/tiny")
    assert Path(folder, "tokenizer.json").read_bytes() == hub.models["test/tiny"]["tokenizer.json"]
    assert "model.safetensors" not in hub.downloaded
    assert (user.obtain("test/tiny"), user.connections) == ([folder], set())


def test_refusals_say_what_to_do_and_download_no_weights(user, hub, checkpoint, ir):
    for name in ("gated", "down"):
        hub.publish(f"test/{name}", checkpoint)
    hub.refusals["test/gated", "config.json"] = (401, "GatedRepo")
    hub.refusals["test/down", ""] = (500, "")
    hub.publish("test/mamba", checkpoint, **{"config.json": b'{"model_type": "mamba"}'})
    index = json.dumps({"weight_map": {"head": "../outside.safetensors"}}).encode()
    hub.publish("test/shards", checkpoint, **{"model.safetensors.index.json": index})
    del hub.models["test/shards"]["model.safetensors"]
    hub.publish("test/int8", ir)
    hub.models["test/adapter"] = {"adapter_model.safetensors": b"weights"}
    expected = {
        "test/misspelt": "Check the spelling",
        "test/gated": "Accept its terms",
        "test/down": "answered 500",
        "test/mamba": "recurrent state",
        "test/shards": "does not list weight files",
        "test/int8": "with int8 weights",
        "test/adapter": "has no config.json",
    }
    results = user.obtain(*expected, weights="fp16")
    for result, advice in zip(results, expected.values(), strict=True):
        assert advice in result
        assert len(result) < 300
    assert not [name for name in hub.downloaded if name.endswith((".safetensors", "model.bin"))]


def test_no_network_is_explained(user, hub):
    hub.shutdown()
    hub.server_close()
    assert "Check the network" in user.obtain("test/tiny")[0]
    assert "Unset HF_HUB_OFFLINE" in user.obtain("test/tiny", HF_HUB_OFFLINE="1")[0]


def test_one_gguf_model_downloads_by_its_type_or_its_url(user, hub, checkpoint, tmp_path):
    written(checkpoint, tmp_path / "tiny-Q4_K_M.gguf", tensors_per_file=12)
    parts = {f"Q4/{file.name}": file.read_bytes() for file in tmp_path.glob("tiny-*.gguf")}
    others = ["tiny-Q8_0.gguf", "tiny-UD-Q8_0.gguf", "tiny-BF16.gguf", "mmproj-Q4_K_M.gguf"]
    hub.models["test/tiny-GGUF"] = parts | dict.fromkeys([*others, "README.md"], b"other")
    hub.models["test/hybrid"], hub.architectures["test/hybrid"] = parts, "qwen35"
    page = "https://huggingface.co/test/tiny-GGUF"
    names = ["test/tiny-GGUF", "test/tiny-GGUF:q4_k_m", "hf.co/test/tiny-GGUF:Q4_K_M", f"{page}/"]
    names += [f"{page}/{way}/main/{max(parts)}?download=true" for way in ("blob", "resolve")]
    names += [f"{page}/tree/main/Q4", "hf.co/test/tiny-GGUF:latest"]
    hub.models["test/small"] = {"small-IQ2_XS.gguf": b"other"}
    refused = {
        "test/small": "IQ2_XS weights do not run",
        f"{page}/tree/main/Q8": "no GGUF file for Q8/",
        "test/tiny-GGUF:F16": "no GGUF file for F16",
        "test/tiny-GGUF:Q8_0": "several GGUF files",
        "test/hybrid:Q4_K_M": "architecture qwen35",
    }
    folder, *results = user.obtain(*names, *refused)
    assert results[: len(names) - 1] == [folder] * (len(names) - 1)
    for result, advice in zip(results[len(names) - 1 :], refused.values(), strict=True):
        assert advice in result
    assert (len(parts), sorted(hub.downloaded)) == (2, sorted(parts))
    assert (user.obtain(*names), user.connections) == ([folder] * len(names), set())
