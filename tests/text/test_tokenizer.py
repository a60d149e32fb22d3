import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pipeline.errors import InvalidInput, ModelUnavailable
from pipeline.store import Store
from pipeline.text.tokenizer import MAX_CHARACTERS, Tokenizer
from tests.text.vocabularies import KINDS, model_files, pair

FRAGMENTS = [
    *("a", "The", " ", "  ", "\n", "\t", "\r\n", "\0", "1", "23", "你", "😀", "é", "e\u0301", "'s"),
    *("<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<mask>", "<think>", "<table>", "<unk>", "<"),
    *("<0x41>", "▁", "\xa0", "\x1c", "\x85", "\x04", "\u180e", "\u2028", "\ufeff", "²", "."),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@settings(derandomize=True, deadline=None, max_examples=150)
@given(text=texts)
def test_ids_and_text_equal_transformers(kind, text):
    ours, reference = pair(kind).ours, pair(kind).reference
    ids = ours.encode(text, add_special_tokens=False)
    assert ids == reference.encode(text, add_special_tokens=False)
    assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@every_kind
@pytest.mark.parametrize(
    "text", ["", "The fox", "ends in NUL\0", "The quick fox. " * 3000], ids=len
)
def test_special_tokens_are_added_and_nothing_is_cut(kind, text):
    assert pair(kind).ours.encode(text) == pair(kind).reference.encode(text)


@pytest.mark.parametrize("kind", ["smollm", "mistral"])
def test_a_megabyte_without_spaces_is_encoded_whole(kind):
    text = "thequickfox" * 95_000
    assert pair(kind).ours.decode(pair(kind).ours.encode(text)) == text


def test_text_beyond_any_context_is_refused():
    with pytest.raises(InvalidInput, match="4,000,000 characters"):
        pair("qwen").ours.encode("a" * (MAX_CHARACTERS + 1))


def test_surrogates_are_joined_or_replaced():
    ours = pair("qwen").ours
    assert ours.encode("a\ud800b\ud83d\ude00\udc00") == ours.encode("a\ufffdb😀\ufffd")


def test_a_prompt_that_spells_bos_has_one():
    ids = pair("mistral").ours.encode("<s>The fox")
    assert ids[0] == 1
    assert ids.count(1) == 1


@every_kind
def test_the_vocabulary_is_that_of_transformers(kind):
    ours, reference = pair(kind).ours, pair(kind).reference
    added = reference.added_tokens_decoder
    assert ours.size == len(reference) == len(ours.token_bytes)
    assert ours.added_tokens == {token.content: id_ for id_, token in added.items()}
    assert ours.control_ids == {id_ for id_, token in added.items() if token.special}
    [before] = reference.encode("<|im_end|>" if kind != "gpt2" else "a", add_special_tokens=False)
    expected = reference.batch_decode([[before, id_] for id_ in range(ours.size)])
    spelled = [ours.token_bytes[before] + spelling for spelling in ours.token_bytes]
    assert [text.decode(errors="replace") for text in spelled] == expected
    assert ours.decode([ours.size + 5]) == ""


def test_end_tokens_come_from_every_file(tmp_path):
    folder = shutil.copytree(pair("mistral").folder, tmp_path / "modèle 模型")
    (folder / "special_tokens_map.json").write_text(
        json.dumps({"eos_token": {"content": "<|im_end|>"}}), encoding="utf-8"
    )
    files = model_files(folder, {"eos_token_id": 7}, {"eos_token_id": [8, 9, 10**6]})
    tokenizer = Tokenizer(files, Store(tmp_path / "café cache"))
    assert tokenizer.end_ids == {2, 7, 8, 9, tokenizer.added_tokens["<|im_end|>"]}


def test_added_tokens_may_be_listed_in_the_settings_alone(tmp_path):
    folder = shutil.copytree(pair("phi3").folder, tmp_path / "model")
    listed = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    (folder / "tokenizer.json").unlink()
    declared = {"added_tokens_decoder": {token.pop("id"): token for token in listed}}
    (folder / "tokenizer_config.json").write_text(json.dumps(declared), encoding="utf-8")
    text = "<|im_start|> a<think>"
    assert Tokenizer(model_files(folder), Store()).encode(text) == pair("phi3").ours.encode(text)


def test_a_new_tokenizer_at_the_same_path_is_not_mistaken_for_the_old(tmp_path):
    for kind in ("qwen", "mistral"):
        shutil.copytree(pair(kind).folder, tmp_path, dirs_exist_ok=True)
        tokenizer = Tokenizer(model_files(tmp_path), Store())
        assert tokenizer.encode("The fox") == pair(kind).reference.encode("The fox")


@pytest.mark.parametrize("year", [2024, 2025])
def test_an_ir_from_older_tools_gives_the_same_ids(year):
    folder = Path(__file__).parents[1] / "fixtures" / f"exported-{year}"
    text = "".join(FRAGMENTS) * 5
    tokenizer = Tokenizer(model_files(folder), Store())
    reference = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    assert ids == reference.encode(text)
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_a_damaged_ir_is_named(tmp_path):
    folder = shutil.copytree(pair("qwen").folder, tmp_path / "model")
    (folder / "openvino_tokenizer.bin").write_bytes(b"cut short")
    with pytest.raises(ModelUnavailable, match="openvino_tokenizer"):
        Tokenizer(model_files(folder), Store())


def test_threads_get_their_own_ids():
    ours = pair("smollm").ours
    prompts = [f"Prompt {number} " * number for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ours.encode, prompts)) == [ours.encode(text) for text in prompts]


def test_no_converter_is_needed_even_the_first_time(tmp_path):
    program = """if True:
        import sys
        from pathlib import Path
        sys.modules.update(transformers=None, tokenizers=None, torch=None)
        from pipeline.sources.files import DETOKENIZER, TOKENIZER, ModelFiles
        from pipeline.store import Store
        from pipeline.text.tokenizer import Tokenizer
        at = Path(sys.argv[1])
        files = ModelFiles("", at, at, at, at / TOKENIZER, at / DETOKENIZER, {}, {})
        print(Tokenizer(files, Store(sys.argv[2])).encode("The fox"))
        assert "openvino_tokenizers" not in sys.modules
    """
    command = [sys.executable, "-c", program, pair("mistral").folder, tmp_path]
    assert json.loads(subprocess.check_output(command)) == pair("mistral").ours.encode("The fox")
