"""GGUF files give what their checkpoints give, or are refused."""

import json
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from pipeline import ModelUnavailable, StaticLLMPipeline, UnsupportedModel
from pipeline.core import CORE
from pipeline.device.cpu import cpu_profile
from pipeline.ir.weights import find_projections
from pipeline.sources import child, files, obtain
from pipeline.sources.gguf.conversion import convert
from pipeline.sources.gguf.names import LAYERS_PER_CHANNEL
from pipeline.sources.tokenizer_file import read_tokenizer
from pipeline.text.tokenizer import Tokenizer
from tests.engine.helpers import TOLERANCE, load, random_ids
from tests.engine.invariance import check_every_position
from tests.support.checkpoints import CORPUS, save_checkpoint
from tests.support.gguf_files import as_type, random_blocks, written
from tests.support.plain_openvino import plain_logits
from tests.support.recipes import PROJECT, RECIPES
from tests.support.reference import reference_logits

IDS = random_ids(130)  # past LongRoPE's switch
CHAT = [{"role": "user", "content": CORPUS}]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# A file does not state Gemma 3's pattern of windows, nor the scale of its attention.
AS_PUBLISHED = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32}
MODELS = {
    "llama": {},
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {},
    "gemma3": AS_PUBLISHED | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"sliding_window": 40},
    "phi4-mini": {},
}


@pytest.fixture
def no_child(monkeypatch):
    def run(name, parts, output, *settings):
        convert(name, parts, output, *settings)

    monkeypatch.setattr(child, "convert_gguf", run)


def checkpoint_of(family, folder, **changes):
    recipe = RECIPES[family]
    save_checkpoint(folder / "checkpoint", recipe.model_type, recipe.tiny | changes)
    return folder / "checkpoint"


def setting(key, value):
    return lambda writer: writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


@pytest.mark.parametrize("family", MODELS)
def test_it_matches_transformers(family, tmp_path, no_child):
    checkpoint = checkpoint_of(family, tmp_path, **MODELS[family])
    llm = load(written(checkpoint, tmp_path / "tiny.gguf"), speculate=False)
    for ids in (IDS[:60], IDS):
        assert np.abs(llm.logits(ids) - reference_logits(checkpoint, ids)).max() < TOLERANCE
    check_every_position(llm, IDS[:40])


def test_linear_scaling_under_its_older_name(get, tmp_path, no_child):
    def rename(writer):
        settings = writer.kv_data[0]
        settings["llama.rope.scale_linear"] = settings.pop("llama.rope.scaling.factor")
        del settings["llama.rope.scaling.type"]

    checkpoint = checkpoint_of("llama2", tmp_path)
    found = plain_logits(get(written(checkpoint, tmp_path / "old.gguf", edit=rename)).folder, IDS)
    np.testing.assert_allclose(found, reference_logits(checkpoint, IDS), atol=1e-3)


def test_a_quantised_file_chats_without_torch_and_converts_once(tiny, tmp_path):
    file = written(tiny("llama").checkpoint, tmp_path / "modèle Q8.gguf", as_type("Q8_0"))
    for package in ("torch", "transformers", "nncf", "optimum"):
        (tmp_path / f"{package}.py").write_text("raise ImportError", "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        command = [sys.executable, "-m", "pipeline.chat", "--model", file, "--prompt", "Hello"]
        done = subprocess.run([*command, "--max-new-tokens", "3"], cwd=PROJECT, capture_output=True)
        assert done.returncode == 0, done.stderr
        patch.delattr(child, "convert_gguf")
        llm, original = load(file), load(tiny("llama").ir)
    assert (llm.name, llm.encode(CHAT)) == ("modèle Q8", original.encode(CHAT))
    grouping = "per channel" if cpu_profile({}).gguf_weights else "in groups of 32"
    assert llm.kv_layout().weight_formats == (f"int8 symmetric {grouping}",)
    expected = original.logits(IDS)
    assert np.std(llm.logits(IDS) - expected) < 0.1 * np.std(expected)
    check_every_position(llm, IDS[:40])


def test_q8_0_can_stay_as_it_is_or_keep_only_its_ends(tiny, store, tmp_path, no_child):
    file = written(tiny("llama").checkpoint, tmp_path / "tiny.gguf", as_type("Q8_0"))
    for weights, groups in [(None, (32, 32)), (LAYERS_PER_CHANNEL, (0, 32))]:
        found = obtain(file, weights=None, int4_groups=(), store=store, gguf_weights=weights)
        first, *_, head = find_projections(CORE.read_model(found.graph).get_ordered_ops())
        assert (first.format.group, head.format.group) == groups
        llm = load(found.folder, speculate=False, properties={"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0})
        assert np.abs(llm.logits(IDS) - plain_logits(found.folder, IDS)).max() < TOLERANCE


def test_every_type_of_weights_is_read_as_the_gguf_package_reads_it(get, tmp_path, no_child):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    checkpoint = checkpoint_of("llama", tmp_path, **sizes)
    types = ["Q2_K", "Q3_K", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0"]
    types += ["Q4_K"] * 6
    expected = {}

    def encode(name, matrix):
        blocks = random_blocks(types.pop(0), matrix.shape)
        expected[name] = rows = gguf.quants.dequantize(*blocks)
        if "attn_q" in name or "attn_k" in name:  # from neighbouring channels to a head's halves
            expected[name] = rows.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(rows.shape)
        return blocks

    file = written(checkpoint, tmp_path / "mixed.gguf", encode)
    assert not types
    for weights, kind, limit in [
        ("fp16", "fp16", 0.003),
        (None, "int8 symmetric per channel", 0.02),
        ("int4", "int4 symmetric in groups of 128", 0.2),
    ]:
        *layers, head = find_projections(
            CORE.read_model(get(file, weights).graph).get_ordered_ops()
        )
        assert {str(projection.format) for projection in layers} == {kind}
        for found in (projection.matrix() for projection in (*layers, head)):
            alike = (each for each in expected.values() if each.shape == found.shape)
            assert min(np.std(found - each) / np.std(each) for each in alike) < limit


def test_the_npu_gets_weights_that_it_takes(tiny, tmp_path, no_child):
    file = written(tiny("qwen3").checkpoint, tmp_path / "tiny.gguf", as_type("Q8_0"))
    llm = StaticLLMPipeline(file, "NPU", max_context=64, properties={"NPUW_DEVICES": "CPU"})
    assert llm.kv_layout().weight_formats == ("int8 symmetric per channel",)
    assert llm.device_check.failure is None


def test_a_folder_split_files_and_ollama_give_the_same_model(
    get, checkpoint, tmp_path, monkeypatch, no_child
):
    for name in ("one", "split", "ollama/blobs", "ollama/manifests/host/library/Tiny"):
        (tmp_path / name).mkdir(parents=True)
    file = written(checkpoint, tmp_path / "one/tiny.gguf", as_type("Q4_0"))
    (tmp_path / "one/mmproj-tiny.gguf").touch()
    written(checkpoint, tmp_path / "split/tiny.gguf", as_type("Q4_0"), tensors_per_file=9)
    parts = sorted((tmp_path / "split").iterdir())
    shutil.copy(file, tmp_path / f"ollama/blobs/sha256-{'a' * 64}")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}"}
    for tag, layers in {"latest": [layer], "1b": [layer], "cloud": []}.items():
        manifest = tmp_path / "ollama/manifests/host/library/Tiny" / tag
        manifest.write_text(json.dumps({"layers": layers}), "utf-8")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))

    expected = plain_logits(get(file).folder, IDS)
    for model in (file.parent, parts[0].parent, parts[-1], "tiny", "tiny:1b"):
        assert np.array_equal(plain_logits(get(model).folder, IDS), expected)
    parts[1].unlink()
    shutil.copy(file, tmp_path / "one/other.gguf")
    for model, advice in {
        parts[0]: f"lacks its file {parts[1]}",
        shutil.copy(parts[0], tmp_path / "renamed.gguf"): "lacks some or all of its weights",
        file.parent: "several GGUF files",
        "tiny:7b": "ollama pull tiny:7b",
        "tiny:cloud": "no GGUF weights",
        "absent.gguf": "no file absent.gguf",
        r"C:\models\absent.gguf": "no folder or file",
    }.items():
        with pytest.raises(ModelUnavailable, match=re.escape(advice)):
            get(model)


@pytest.mark.parametrize(
    ("edit", "part"),
    [
        (setting("general.architecture", "qwen35"), "architecture qwen35"),
        (setting("llama.expert_count", 8), "mixture of experts"),
        (setting("llama.attention.causal", False), "not causal"),
        (setting("llama.rope.scaling.yarn_beta_fast", 4.0), "RoPE scaling"),
        (setting("tokenizer.ggml.pre", "unheard-of"), "unheard-of"),
        (lambda writer: writer.add_tensor("blk.0.ffn_up.bias", np.ones(128, "f4")), "ffn_up.bias"),
    ],
)
def test_what_would_be_wrong_is_refused(get, store, checkpoint, tmp_path, no_child, edit, part):
    with pytest.raises(UnsupportedModel, match=part):
        get(written(checkpoint, tmp_path / "tiny.gguf", edit=edit))
    assert store.entries() == []


def test_the_child_explains_another_type_of_weights(get, checkpoint, tmp_path):
    file = written(
        checkpoint, tmp_path / "tiny.gguf", lambda _, m: random_blocks("IQ4_NL", m.shape)
    )
    with pytest.raises(UnsupportedModel, match="its weights are IQ4_NL"):
        get(file)


def test_a_file_that_is_cut_short_is_refused(get, checkpoint, tmp_path, no_child):
    whole = written(checkpoint, file := tmp_path / "tiny.gguf", as_type("Q8_0")).read_bytes()
    for length in (0, 3, 20, 500, 9000, len(whole) // 2, len(whole) - 40):
        file.write_bytes(whole[:length])
        with pytest.raises(ModelUnavailable, match="cut short"):
            get(file)


def test_a_sentencepiece_vocabulary_and_every_end_token(get, store, checkpoint, tmp_path, no_child):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        control_symbols=["<|end|>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    pieces, ids = SentencePieceProcessor(str(tmp_path / "pieces.model")), range(512)

    def edit(writer):
        kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte}
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces.id_to_piece(list(ids)))
        writer.add_token_scores(pieces.get_score(list(ids)))
        writer.add_token_types([next((k for k, has in kinds.items() if has(n)), 1) for n in ids])
        writer.add_bos_token_id(1)
        writer.add_sampling_temp(0.6)

    model = get(written(checkpoint, tmp_path / "tiny.gguf", edit=edit))
    tokenizer, text = Tokenizer(model, store), f"{CORPUS}  unheard of: ж\t"
    assert tokenizer.encode(text) == [1, *pieces.encode(text)]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.end_ids == {2, 3}
    assert model.generation_config["temperature"] == 0.6


def test_smollm_has_the_token_ids_of_its_checkpoint(smollm, get, tmp_path, no_child):
    checkpoint = checkpoint_of("llama", tmp_path, vocab_size=49152)
    files.copy_text_files(smollm.checkpoint, checkpoint)
    ours = read_tokenizer(get(written(checkpoint, tmp_path / "tiny.gguf")).folder)
    text = CORPUS + (PROJECT / "README.md").read_text("utf-8") + " 1234<|im_end|>\n\n  x"
    assert ours.encode(text).ids == read_tokenizer(smollm.checkpoint).encode(text).ids
