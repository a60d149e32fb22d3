import json
import os
import shutil
import sys

import pytest
from tokenizers import Tokenizer as Original

from pipeline.errors import InvalidInput, MissingExtra, ModelUnavailable, UnsupportedModel
from pipeline.sources.checkpoint import INT4_FROM_PARAMETERS, Checkpoint
from pipeline.text.template import ChatTemplate
from pipeline.text.tokenizer import Tokenizer
from tests.sources.first_release import as_first_release
from tests.support.recipes import PROJECT


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes), encoding="utf-8")


def flip_last_bit(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


def uninstall_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optimum", None)


def test_an_ir_is_used_in_place_without_the_extra(get, ir, store, monkeypatch):
    uninstall_extra(monkeypatch)
    files = get(str(ir))
    assert (files.name, files.graph.parent, files.tokenizer.parent) == (ir.name, ir, ir)
    assert files.config["model_type"] == "llama"
    assert files.generation_config["eos_token_id"] == 2
    assert store.entries() == []


def test_the_fingerprint_follows_the_content_and_not_the_path(get, ir, tiny, store):
    original = get(ir).fingerprint(store)
    assert get(tiny("llama", "int8").ir).fingerprint(store) == original
    flip_last_bit(ir / "openvino_model.bin")
    assert get(ir).fingerprint(store) != original


@pytest.mark.parametrize("actual", ["fp32", "fp16", "int8", "int4"])
def test_weights_that_a_ready_ir_does_not_have_are_refused(get, tiny, actual):
    ir = tiny("llama", actual, **{"hidden_size": 128} if actual == "int4" else {}).ir
    for asked in ("fp16", "int8", "int4"):
        if asked == actual:
            assert get(ir, asked).folder == ir
        else:
            with pytest.raises(InvalidInput, match=f"with {actual} weights.*as {asked}"):
                get(ir, asked)


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_model.xml"])
def test_a_truncated_ir_is_refused(get, ir, name):
    os.truncate(ir / name, (ir / name).stat().st_size - 20)
    with pytest.raises(ModelUnavailable, match="cut short"):
        get(ir)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "is not a model"),
        ("model.safetensors", "lacks its weights"),
        ("tokenizer.json", "has no tokenizer"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(get, checkpoint, name, message):
    (checkpoint / name).unlink()
    with pytest.raises(ModelUnavailable, match=message):
        get(checkpoint)


def test_what_is_not_a_model_is_refused(get, checkpoint):
    for model in (checkpoint / "absent", "./absent", "a/b/c", "two words", "x" * 5000):
        with pytest.raises(ModelUnavailable, match="Check the path"):
            get(model)
    with pytest.raises(ModelUnavailable, match="is a file"):
        get(checkpoint / "config.json")
    for arguments in ([""], [None], [checkpoint, "int3"]):
        with pytest.raises(InvalidInput):
            get(*arguments)
    (checkpoint / "config.json").write_bytes(b"{")
    with pytest.raises(ModelUnavailable, match=r"config\.json"):
        get(checkpoint)


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["BertForMaskedLM"]}, "not a causal"),
        ({"use_bidirectional_attention": True}, "not causal"),
        ({"model_type": "mamba2"}, "recurrent"),
        ({"model_type": "rwkv"}, "recurrent"),
        ({"text_config": {"model_type": "jamba"}}, "recurrent"),
        ({"vision_config": {}}, "multimodal"),
        ({"model_type": "homemade", "auto_map": {"AutoModelForCausalLM": "a.B"}}, "remote code"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
    ],
)
def test_an_architecture_that_cannot_work_is_named(get, checkpoint, exports, changes, part):
    edit_config(checkpoint, **changes)
    with pytest.raises(UnsupportedModel, match=part):
        get(checkpoint)
    assert exports == []


def test_remote_code_that_transformers_has_replaced_is_no_obstacle(get, checkpoint, exports):
    edit_config(checkpoint, model_type="phi3", auto_map={"AutoModelForCausalLM": "a.B"})
    get(checkpoint)
    assert len(exports) == 1


def test_an_export_is_made_once_and_outlives_the_extra(get, checkpoint, exports, monkeypatch):
    first = get(checkpoint)
    uninstall_extra(monkeypatch)
    assert get(checkpoint, "int8", (128,)) == first
    assert exports == [("int8", None)]
    with pytest.raises(MissingExtra, match="export"):
        get(checkpoint, "fp16")


def test_an_export_that_release_0_1_0_cached_is_found(get, ir, store, exports, tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_bytes(b"{}")
    entry = shutil.copytree(ir, store.root / "exports/fb5413c81cf323ca17728156")
    (entry / ".entry.json").write_bytes(b'{"label": "a model, int8", "sizes": {}}')
    assert get(tmp_path).weights.read_bytes() == (ir / "openvino_model.bin").read_bytes()
    (tmp_path / "chat_template.jinja").write_bytes(b"new")
    assert [entry.path for entry in store.entries()] == [get(tmp_path).folder]
    assert exports == []


def test_a_wrong_tokenizer_in_such_an_export_is_mended(get, checkpoint, ir, store, exports):
    expected = Original.from_file(str(checkpoint / "tokenizer.json")).encode("the cat sat").ids
    as_first_release(checkpoint, ir, store, str(checkpoint))
    with pytest.raises(UnsupportedModel, match="drops every space"):
        Tokenizer(get(ir), store)
    files = get(checkpoint)
    assert Tokenizer(files, store).encode("the cat sat") == expected
    assert Tokenizer(get(files.folder), store).encode("the cat sat") == expected
    assert exports == []


def test_text_files_are_read_from_the_checkpoint_and_cause_no_export(
    get, checkpoint, exports, store
):
    first = get(checkpoint, "int8").folder, get(checkpoint, "fp16").folder
    (checkpoint / "chat_template.jinja").write_text("Hello", encoding="utf-8")
    (checkpoint / "generation_config.json").write_text('{"top_k": 3}', encoding="utf-8")
    files = get(checkpoint)
    assert ChatTemplate(files, Tokenizer(files, store)).source_for() == "Hello"
    assert files.generation_config == {"top_k": 3}
    (checkpoint / "generation_config.json").unlink()
    assert get(checkpoint).generation_config == {}
    assert (files.folder, get(checkpoint, "fp16").folder, len(exports)) == (*first, 2)


def test_new_weights_get_a_new_export_and_the_earlier_one_stays(get, checkpoint, exports, caplog):
    caplog.set_level("INFO", "pipeline")
    first = get(checkpoint).folder
    assert "earlier weights" not in caplog.text
    flip_last_bit(checkpoint / "model.safetensors")
    assert get(checkpoint).folder != first
    assert "earlier weights" in caplog.text
    flip_last_bit(checkpoint / "model.safetensors")
    assert (get(checkpoint).folder, len(exports)) == (first, 2)


@pytest.mark.parametrize(
    ("changes", "groups", "expected"),
    [
        ({"hidden_size": 256, "head_dim": 32}, (128, 64, 32), ("int4", 128)),
        ({"hidden_size": 256, "head_dim": 24}, (128, 64, 32), ("int4", 32)),
        ({"hidden_size": 576}, (128, 64, 32), ("int4", 64)),
        ({"hidden_size": 576}, (128,), ("int8", None)),
    ],
)
def test_int4_takes_the_first_group_that_fits(
    get, checkpoint, exports, caplog, changes, groups, expected
):
    caplog.set_level("INFO", "pipeline")
    edit_config(checkpoint, **changes)
    get(checkpoint, "int4", groups)
    assert exports == [expected]
    assert ("Using int8" in caplog.text) == (expected[0] == "int8")


@pytest.mark.slow
def test_the_default_format_follows_the_size(smollm, store):
    assert Checkpoint.read("", smollm.checkpoint, store).parameters == pytest.approx(135e6, 0.01)
    for parameters, weights in [(INT4_FROM_PARAMETERS - 1, "int8"), (INT4_FROM_PARAMETERS, "int4")]:
        assert Checkpoint("", "", parameters, [256]).choose_format(None, (128,))[0] == weights


@pytest.mark.parametrize("year", [2024, 2025])
def test_older_exports_run_without_the_extra_and_never_truncate(get, store, monkeypatch, year):
    uninstall_extra(monkeypatch)
    files = get(PROJECT / f"tests/fixtures/exported-{year}")
    text = "The quick brown fox<|im_end|> café " * 40
    expected = Original.from_file(str(files.folder / "tokenizer.json")).encode(text).ids
    assert Tokenizer(files, store).encode(text) == expected


@pytest.mark.parametrize("fault", ["missing", "damaged", "too old"])
def test_an_unusable_tokenizer_ir_needs_only_the_file(get, ir, store, monkeypatch, fault):
    expected = Tokenizer(get(ir), store).encode("Hello, 世界")
    graph = ir / "openvino_tokenizer.xml"
    if fault == "missing":
        graph.unlink()
    elif fault == "damaged":
        os.truncate(graph.with_suffix(".bin"), 100)
    else:
        for suffix in (".xml", ".bin"):  # a whole IR, without the operations that are needed
            shutil.copy(ir / f"openvino_detokenizer{suffix}", graph.with_suffix(suffix))
    uninstall_extra(monkeypatch)
    assert Tokenizer(get(ir), store).encode("Hello, 世界") == expected
    (ir / "tokenizer.json").unlink()
    with pytest.raises(ModelUnavailable, match=f"is {fault}.*Copy the original"):
        Tokenizer(get(ir), store)
