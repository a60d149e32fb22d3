import copy
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pipeline.device.memory import release_heap
from pipeline.errors import InvalidInput, ModelUnavailable
from pipeline.store import Store
from pipeline.text.encoders import IrEncoder
from pipeline.text.tokenizer import MAX_CHARACTERS, Tokenizer
from tests.support.folders import model_files
from tests.text.vocabularies import CORPUS, KINDS, export, pair

FRAGMENTS = [
    *("a", "The", " ", "  ", "\n", "\t", "\r\n", "\0", "1", "23", "你", "😀", "é", "e\u0301", "'s"),
    *("<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<mask>", "<think>", "<table>", "<unk>", "<"),
    *("<0x41>", "▁", "\xa0", "\x1c", "\x85", "\x04", "\u180e", "\u2028", "\ufeff", "²", "."),
    "\u0323",
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)
every_kind = pytest.mark.parametrize("kind", KINDS)


def uses_ir(tokenizer, text):
    return isinstance(tokenizer._encoder_for(text), IrEncoder)


def without_file(kind, tmp_path):
    folder = shutil.copytree(pair(kind).folder, tmp_path / "model")
    listed = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    (folder / "tokenizer.json").unlink()
    declared = {"added_tokens_decoder": {token.pop("id"): token for token in listed}}
    (folder / "tokenizer_config.json").write_text(json.dumps(declared), encoding="utf-8")
    return folder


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
    folder = without_file("phi3", tmp_path)
    written = json.loads((pair("phi3").folder / "tokenizer.json").read_bytes())
    (folder / "tokenizer.json").write_text(json.dumps(written | {"added_tokens": []}), "utf-8")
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


@every_kind
def test_the_ir_serves_where_it_agrees_with_the_file(kind):
    # Qwen's IR composes accents in another way.
    assert uses_ir(pair(kind).ours, "The fox 你好") == (kind != "qwen")


@pytest.mark.parametrize("kind", ["smollm", "phi3", "gemma"])
def test_an_ir_alone_serves_too(kind, tmp_path):
    text = "".join(FRAGMENTS).replace("\u180e", "")
    alone = Tokenizer(model_files(without_file(kind, tmp_path)), Store())
    assert alone.encode(text) == pair(kind).ours.encode(text)
    assert alone.token_bytes == pair(kind).ours.token_bytes


def test_a_zeroed_page_in_an_ir_is_noticed_before_it_runs(tmp_path):
    folder = without_file("smollm", tmp_path)
    with (folder / "openvino_tokenizer.bin").open("rb+") as file:
        file.seek(500_000)
        file.write(bytes(4096))
    with pytest.raises(ModelUnavailable, match="is damaged"):
        Tokenizer(model_files(folder), Store())


def test_an_ir_serves_beside_a_model_file_of_another_library(tmp_path):
    (folder := without_file("gemma", tmp_path)).joinpath("tokenizer.model").write_bytes(b"IQ== 0")
    assert Tokenizer(model_files(folder), Store()).encode("a") == pair("gemma").ours.encode("a")


def test_the_file_is_prepared_again_if_the_cache_has_been_emptied(tmp_path):
    ours = Tokenizer(model_files(pair("gemma").folder), Store(tmp_path / "cache"))
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert ours.encode("𠮷") == pair("gemma").reference.encode("𠮷")


def test_characters_that_the_libraries_class_differently_get_the_files_ids():
    real = pair("smollm")
    for text in ("a\u180e b", "the \u088fthe", "1 \U000323b0's", "\U000e0100 a"):
        assert not uses_ir(real.ours, text)
        assert real.ours.encode(text) == real.reference.encode(text)


def test_a_whole_word_of_the_vocabulary_is_one_token_where_the_file_says_so(tmp_path):
    merges = [("b", "c"), ("a", "b"), ("c", "d"), ("ab", "cd")]
    entries = [*pre_tokenizers.ByteLevel.alphabet(), *map("".join, merges)]
    ids = {entry: id_ for id_, entry in enumerate(entries)}
    file = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    file.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    file.decoder = decoders.ByteLevel()
    export(PreTrainedTokenizerFast(tokenizer_object=file, eos_token="<end>"), tmp_path)
    assert Tokenizer(model_files(tmp_path), Store()).encode("abcd") == [ids["abcd"]]


def test_a_file_is_read_as_editors_save_it_and_never_truncates(tmp_path):
    file = copy.deepcopy(pair("qwen").reference.backend_tokenizer)
    expected = file.encode("The quick fox. " * 9).ids
    file.enable_truncation(4)
    file.enable_padding(length=500)
    (tmp_path / "tokenizer.json").write_text(file.to_str(True), "utf-8-sig", newline="\r\n")
    assert Tokenizer(model_files(tmp_path), Store()).encode("The quick fox. " * 9) == expected
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs", "utf-8")
    with pytest.raises(ModelUnavailable, match=r"tokenizer\.json.*git lfs"):
        Tokenizer(model_files(tmp_path), Store())


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": 0},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": "<table>"},
        {"model_type": "unigram"},
    ],
    ids=["llama", "no dummy space", "unigram"],
)
def test_a_sentencepiece_model_alone_gives_its_own_ids(tmp_path, options):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sizes = {"vocab_size": 400, "hard_vocab_limit": False, "byte_fallback": True}
        SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, minloglevel=2, **sizes, **options
        )
    reference = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    ours = Tokenizer(model_files(tmp_path), Store())
    for text in ("The lazy dog asks", "  two   spaces ", "héllo 你好 😀\n", "a<table>b", "ﬁ"):
        assert ours.encode(text) == reference.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == reference.decode(reference.encode(text))


@pytest.mark.parametrize("forged", ["<\udc00/s>", "＜/s＞"], ids=["as an entry", "normalised"])
def test_the_file_cannot_be_made_to_find_a_control_token_in_text(tmp_path, forged):
    entries = [("</s>", 0), *((entry, -9) for entry in ["<unk>", *"a</s>"])]
    file = tokenizers.Tokenizer(models.Unigram(entries, unk_id=1))
    file.normalizer, file.decoder = normalizers.NFKC(), decoders.Fuse()
    file.add_tokens([tokenizers.AddedToken("</s>", special=True, normalized=True)])
    file.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer(model_files(tmp_path), Store())
    ids = ours.encode_marked(f"a{forged}</s>", "\udc00")
    assert list(map(ours.spell, ids)) == [b"a", b"<", b"/", b"s", b">", b"</s>"]


@pytest.mark.parametrize("kind", ["smollm", "qwen"])
def test_long_words_are_not_kept(kind):
    def memory_after(numbers):
        for number in numbers:
            pair(kind).ours.encode("q" * number + "xz" * 50_000)
        release_heap()
        return psutil.Process().memory_info().rss

    assert -memory_after(range(3)) + memory_after(range(3, 33)) < 6 << 20


def test_threads_get_their_own_ids():
    ours = pair("smollm").ours
    prompts = [f"Prompt {number} " * number for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ours.encode, prompts)) == [ours.encode(text) for text in prompts]


def test_no_converter_is_needed_even_the_first_time(tmp_path):
    program = """if True:
        import sys
        from pathlib import Path
        sys.modules.update(transformers=None, torch=None)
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
