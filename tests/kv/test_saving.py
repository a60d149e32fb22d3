import errno
import json
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__
from safetensors import safe_open
from safetensors.numpy import save_file

from pipeline import InvalidInput, Restored, StaticLLMPipeline, StorageError
from pipeline.api import cache_file
from tests.kv.helpers import (
    FIXTURES,
    SHORT_ROLLBACK,
    STABLE_MODEL,
    cache_of,
    continuation,
    some_tokens,
)

MESSAGES = [{"role": "user", "content": "é 中文 \ud83d \0"}, {"role": "assistant", "content": ""}]
TOKENS, OTHER_TOKENS = some_tokens(40), some_tokens(30, seed=1)
posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes and links")


@pytest.fixture(scope="module")
def llm():
    return StaticLLMPipeline(STABLE_MODEL, "CPU")


@pytest.fixture
def saved(llm, tmp_path):
    """A file of TOKENS, while the pipeline has gone on to OTHER_TOKENS."""
    cache_of(llm, TOKENS)
    llm.save(path := tmp_path / "a chat é.safetensors", MESSAGES)
    cache_of(llm, OTHER_TOKENS)
    return path


def assert_refused(llm, path, message, error=InvalidInput):
    before = np.array(llm.kv_cache())
    with pytest.raises(error, match=message):
        llm.restore(path)
    np.testing.assert_array_equal(llm.kv_cache(), before)


def content(path):
    with safe_open(path, "numpy") as file:
        return file.metadata(), {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("kv", ["fp16", "int8"])
@pytest.mark.slow
def test_it_continues_exactly_with_other_rows_and_windows(tiny, tmp_path, kv):
    model, path = tiny("llama", weights="int8").ir, tmp_path / "chat"
    original = StaticLLMPipeline(model, "CPU", kv=kv)
    edge = original.kv_layout().windows[0]
    prompt = some_tokens(edge - 11)
    prompt += continuation(original, prompt).token_ids
    original.save(path, MESSAGES)
    expected = continuation(original, [*prompt, 7, 8], tokens=12)

    other = StaticLLMPipeline(
        model, "CPU", kv=kv, prefill_rows=5, decode_rows=3, max_context=edge + 200
    )
    cache_of(other, some_tokens(edge + 150, seed=2))  # a larger window, full of other rows
    assert other.restore(path) == Restored(prompt[:-1], MESSAGES, True, None)
    reply = continuation(other, [*prompt, 7, 8], tokens=12)
    assert reply.cached_tokens == len(prompt) - 1
    assert reply.logprobs == expected.logprobs


def test_the_rope_regime_is_kept(tiny, tmp_path):
    llm = StaticLLMPipeline(tiny("phi4-mini").ir, "CPU")
    long = some_tokens(120)  # the switch is at 96
    cache_of(llm, long)
    llm.save(tmp_path / "long")
    expected = continuation(llm, [*long, 7])
    for prompt, cached in (([*long, 7], 120), (long[:50], 0)):
        cache_of(llm, some_tokens(10, seed=1))
        llm.restore(tmp_path / "long")
        reply = continuation(llm, prompt)
        assert reply.cached_tokens == cached
        assert (reply.logprobs == expected.logprobs) == bool(cached)


def test_a_version_1_file_opens_whole_and_its_rows_are_computed_again(llm):
    reference = np.load(STABLE_MODEL / "reference.npz")
    tokens = reference["token_ids"].tolist()
    llm.reset()
    restored = llm.restore(FIXTURES / "conversation-v1.safetensors")
    messages = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "你好"}]
    assert restored == Restored(tokens[:24], messages, False, restored.reason)
    assert "form of the graph" in restored.reason

    reply = continuation(llm, tokens[:25], tokens=1)
    assert reply.cached_tokens == 0
    logits = reference["logits"][24]
    expected = logits - np.logaddexp.reduce(logits)
    assert reply.token_ids == [logits.argmax()]
    for candidate in reply.logprobs[0].top:
        assert candidate.logprob == pytest.approx(expected[candidate.token_id], abs=0.03)
    _, saved = content(FIXTURES / "conversation-v1.safetensors")
    for index, (key, value) in enumerate(llm.kv_cache()):
        for role, rows in (("key", key.swapaxes(2, 3)[..., :24]), ("value", value[:, :, :24])):
            np.testing.assert_allclose(saved[f"past.{index}.{role}"], rows, atol=0.01, rtol=0.01)


@pytest.mark.skipif(not __cpu_features__.get("AVX512F"), reason="needs more than AVX2")
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_a_file_from_another_instruction_set_gives_the_cold_reply(tiny, tmp_path, weights):
    model, path, prompt = tiny("llama", weights).ir, tmp_path / "chat", some_tokens(300)
    program = (
        "import sys, pipeline; llm = pipeline.StaticLLMPipeline(sys.argv[1], 'CPU');"
        f"llm.generate({prompt[:280]}, max_new_tokens=1); llm.save(sys.argv[2])"
    )
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    subprocess.run(
        [sys.executable, "-c", program, model, path], env=os.environ | limits, check=True
    )
    llm = StaticLLMPipeline(model, "CPU")
    cold = continuation(llm, prompt)
    llm.reset()
    restored = llm.restore(path)
    reply = continuation(llm, prompt)
    assert restored.token_ids == prompt[:280]
    assert reply.cached_tokens == (280 if restored.cache_used else 0)
    assert (reply.token_ids, reply.logprobs) == (cold.token_ids, cold.logprobs)


@pytest.mark.parametrize("kv", ["fp16", "int8"])
@pytest.mark.slow
def test_a_ring_that_has_dropped_rows_continues_exactly(tiny, tmp_path, monkeypatch, kv):
    model, path, prompt = tiny("gemma3").ir, tmp_path / "chat", some_tokens(620)
    roomy = StaticLLMPipeline(model, "CPU", kv=kv)
    expected = continuation(roomy, prompt)
    monkeypatch.setattr(*SHORT_ROLLBACK)
    llm = StaticLLMPipeline(model, "CPU", kv=kv)
    continuation(llm, prompt[:600], tokens=1)
    assert [key.shape[2] for key, _ in llm.kv_cache()] == [256, 256, 600, 256]
    llm.save(path)
    for other in (llm, roomy):
        continuation(other, some_tokens(700, seed=1), tokens=1)
        assert other.restore(path) == Restored(prompt[:600], None, True, None)
        reply = continuation(other, prompt)
        assert (reply.cached_tokens, reply.logprobs) == (600, expected.logprobs)
        other.restore(path)
        assert continuation(other, prompt[:300]).cached_tokens == 0  # those rows are gone


def test_a_file_that_lacks_needed_rows_is_refused(tiny, tmp_path):
    llm, path = StaticLLMPipeline(tiny("gemma3").ir, "CPU"), tmp_path / "chat"
    cache_of(llm, TOKENS)
    llm.save(path)
    metadata, whole = cache_file.read(path)
    whole = {name: array.copy() for name, array in whole.items()}
    expected = continuation(llm, [*TOKENS, 7])

    def keep_last(layer, keys, values):
        key, value = f"past.{layer}.key", f"past.{layer}.value"
        rows = {name: whole[name][..., -values:].copy() for name in (value, f"{value}_scale")}
        rows[key] = whole[key][:, :, -keys:].copy()
        cache_file.write(path, metadata, whole | rows)

    # Layer 0 has a window of 24, which includes the next token. Layer 2 has none.
    for cut in [(0, 22, 22), (0, 40, 23), (2, 39, 39)]:
        keep_last(*cut)
        assert_refused(llm, path, "damaged")
    cache_file.write(path, metadata, {n: t for n, t in whole.items() if n != "past.3.key"})
    assert_refused(llm, path, "damaged")

    keep_last(0, 23, 23)
    assert llm.restore(path).cache_used
    reply = continuation(llm, [*TOKENS, 7])
    assert (reply.cached_tokens, reply.logprobs) == (len(TOKENS), expected.logprobs)


def test_an_empty_cache_can_be_saved(llm, saved):
    llm.reset()
    llm.save(saved, [])
    cache_of(llm, TOKENS)
    assert llm.restore(saved) == Restored([], [], True, None)
    assert continuation(llm, TOKENS).cached_tokens == 0


def test_only_used_rows_are_stored(llm, saved):
    assert 0 < saved.stat().st_size - len(TOKENS) * llm.kv_layout().bytes_per_token < 2000


def other_weights(folder):
    weights = np.memmap(folder / "openvino_model.bin", np.uint8, "r+")
    weights[len(weights) // 8 * 4] ^= 1
    weights.flush()


def other_config(folder):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 5.0}), "utf-8")


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (other_weights, {}, "other weights"),
        (other_config, {}, "config.json"),
        (None, {"kv": "int8"}, "its type is fp16, and this pipeline's is int8"),
        (None, {"properties": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}}, "compile properties"),
        (None, {"max_context": 39}, "40 tokens, and max_context is 39"),
        (None, {"max_context": 40, "properties": {"INFERENCE_NUM_THREADS": 1}}, None),
    ],
)
def test_a_cache_is_used_only_where_it_is_valid(saved, tmp_path, change, options, reason):
    folder = shutil.copytree(STABLE_MODEL, tmp_path / "elsewhere")
    if change:
        change(folder)
    llm = StaticLLMPipeline(folder, "CPU", **options)
    restored = llm.restore(saved)
    assert (restored.token_ids, restored.messages) == (TOKENS, MESSAGES)
    assert restored.cache_used == (reason is None)
    assert restored.reason is None if reason is None else reason in restored.reason
    assert llm.kv_layout().tokens == (0 if reason else len(TOKENS))


@pytest.mark.parametrize(
    ("part", "reason"), [("form", "form of the graph"), ("arithmetic", "other arithmetic")]
)
def test_a_cache_that_was_computed_in_another_way_is_not_used(llm, saved, part, reason):
    metadata, tensors = cache_file.read(saved)
    identity = json.loads(metadata["identity"]) | {part: "another"}
    cache_file.write(saved, metadata | {"identity": json.dumps(identity)}, tensors)
    assert reason in llm.restore(saved).reason
    assert continuation(llm, OTHER_TOKENS).cached_tokens == len(OTHER_TOKENS) - 1


def test_every_truncation_and_flipped_bit_is_refused(llm, saved):
    whole = saved.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(header), *range(header, len(whole), 37), len(whole) - 1]:
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert_refused(llm, saved, "damaged|not a saved conversation|format version")
    for changed in (b"", whole[:5], whole[: header - 9], whole[:header], whole[:-1], whole + b"\0"):
        saved.write_bytes(changed)
        assert_refused(llm, saved, "truncated or damaged")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, tensors: metadata.update(version="2"), "version 2.*upgrade"),
        (lambda metadata, tensors: metadata.update(long_rope="true"), "altered"),
        (lambda metadata, tensors: metadata.pop("checksum"), "altered"),
        (lambda metadata, tensors: metadata.clear(), "not a saved conversation"),
        (lambda metadata, tensors: tensors.pop("messages"), "altered"),
        (lambda metadata, tensors: tensors.update(tokens=tensors["tokens"][:-1]), "altered"),
    ],
)
def test_a_rewritten_file_is_refused(llm, saved, change, message):
    metadata, tensors = content(saved)
    change(metadata, tensors)
    save_file(tensors, saved, metadata or None)
    assert_refused(llm, saved, message)


def test_rows_that_do_not_match_the_tokens_are_refused(llm, saved):
    metadata, tensors = cache_file.read(saved)
    cache_file.write(saved, metadata, tensors | {"tokens": tensors["tokens"][:-1]})
    assert_refused(llm, saved, "altered")


def test_paths_that_hold_no_conversation(llm, tmp_path):
    assert_refused(llm, tmp_path / "missing", "Cannot read .*missing", StorageError)
    assert_refused(llm, tmp_path, "not a file")
    assert_refused(llm, None, "not a file's path")
    assert_refused(llm, STABLE_MODEL / "reference.npz", "not a saved conversation")


@posix
def test_only_the_owner_can_read_it_and_a_link_is_followed(llm, saved, tmp_path):
    saved.chmod(0o666)
    (link := tmp_path / "link").symlink_to(saved)
    llm.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert llm.restore(saved) == Restored(OTHER_TOKENS, None, True, None)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(llm, saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(cache_file, "save_file", fill_the_disk)
    with pytest.raises(StorageError, match="No space"):
        llm.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_the_draft_of_a_killed_save_goes_with_the_next_and_not_before(llm, saved):
    program = """if True:
        import sys
        from pipeline.api import cache_file
        def stall(tensors, path, metadata):
            path.write_bytes(b"half")
            print(flush=True)
            sys.stdin.read()
        cache_file.save_file = stall
        cache_file.write(sys.argv[1], {}, {})
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, saved], **pipes) as other:
        other.stdout.readline()
        llm.save(saved)
        assert list(saved.parent.rglob("draft"))
        other.kill()
    llm.save(saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_never_replaces_another_kind_of_file(llm, tmp_path):
    (tmp_path / "notes.txt").write_text("mine", "utf-8")
    save_file({"weight": np.ones(3)}, tmp_path / "model.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in (*before, tmp_path):
        with pytest.raises(InvalidInput, match="exists and is not a saved conversation"):
            llm.save(path)
    with pytest.raises(StorageError, match="folder that exists"):
        llm.save(tmp_path / "missing" / "chat")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "messages", ["hello", ["hello"], [{"content": b"x"}], [{1: "x"}], [{"n": float("nan")}]]
)
def test_messages_that_would_not_come_back_are_refused(llm, tmp_path, messages):
    with pytest.raises(InvalidInput, match="JSON data"):
        llm.save(tmp_path / "chat", messages)
    assert not list(tmp_path.iterdir())
