"""Writes a GGUF file's tokenizer, chat template and end tokens as a checkpoint has them."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from pipeline.errors import UnsupportedModel
from pipeline.sources import files
from pipeline.sources.gguf.reading import GgufModel
from pipeline.sources.tokenizer_file import from_sentencepiece, surrounded_by

# A GGUF file only names its pre-tokenizer, so the patterns are kept here.
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT_2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA_3 = rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_WORD_PATTERNS = {
    "gpt-2": [_GPT_2],
    "smollm": [r"\p{N}", _GPT_2],
    **{name: [_LLAMA_3] for name in ("llama-bpe", "llama3", "falcon3", "dbrx", "smaug-bpe")},
    **{name: [_QWEN_2] for name in ("qwen2", "deepseek-r1-qwen")},
    "tekken": [rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
    "gpt-4o": [rf"{_CASED}{_ENDING}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
}
# These take a word of the vocabulary whole, whatever the merges say, and begin a text with BOS.
_LIKE_LLAMA_3 = ("llama-bpe", "llama3", "falcon3", "tekken")
# Many files name only one of the tokens that end a turn.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>"),
    *("<|endoftext|>", "<|end_of_text|>"),
)
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_ADDED_KINDS = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def write_text_files(model: GgufModel, folder: Path) -> None:
    tokens = _setting(model, "tokens") or []
    kinds = _setting(model, "token_type") or [TokenType.NORMAL] * len(tokens)
    ends = [id_ for id_, text in enumerate(tokens) if text in _END_TOKENS]
    for id_ in ends:
        kinds[id_] = TokenType.CONTROL
    match _setting(model, "model"):
        case "llama":
            tokenizer = _sentencepiece(model, tokens, kinds)
        case "gpt2":
            tokenizer = _byte_level(model, tokens)
        case other:
            raise _unknown(model, other)
    # Phi-3's tokens swallow the white space after them, which its files do not record.
    strips = model.architecture == "phi3" and _setting(model, "model") == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kind != TokenType.USER_DEFINED,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
            )
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED_KINDS
        ]
    )
    ids = {name: _setting(model, f"{key}_token_id") for name, key in _NAMED.items()}
    named = {name: id_ for name, id_ in ids.items() if id_ is not None and id_ < len(tokens)}
    usual = {"bos": _setting(model, "model") == "llama" or _setting(model, "pre") in _LIKE_LLAMA_3}
    tokenizer.post_processor = surrounded_by(
        {n: id_ for n, id_ in named.items() if _setting(model, f"add_{n}_token", usual.get(n))}
    )
    tokenizer.save(str(folder / files.TOKENIZER_FILE))

    settings: dict[str, Any] = {f"{name}_token": tokens[id_] for name, id_ in named.items()}
    settings["chat_template"] = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": model.get(key)
        for key in model.keys()  # noqa: SIM118
        if re.fullmatch(r"tokenizer\.chat_template(\.\w+)?", key)
    }
    declared = (_setting(model, f"{name}_token_id") for name in ("eos", "eot", "eom"))
    ends += [*(id_ for id_ in declared if id_ is not None), *_setting(model, "eos_token_ids", [])]
    sampling = {name: model.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    generation = {name: round(value, 6) for name, value in sampling.items() if value is not None}
    generation |= {"do_sample": True} if generation.get("temperature") else {}
    for name, content in [
        (files.TOKENIZER_CONFIG, settings),
        (files.GENERATION_CONFIG, generation | {"eos_token_id": sorted(set(ends))}),
    ]:
        (folder / name).write_text(json.dumps(content), "utf-8")


def _sentencepiece(model: GgufModel, tokens: list[str], kinds: list[int]) -> Tokenizer:
    proto = ModelProto()
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    proto.trainer_spec.unk_id = _setting(model, "unknown_token_id", 0)
    proto.normalizer_spec.add_dummy_prefix = _setting(model, "add_space_prefix", True)
    proto.normalizer_spec.remove_extra_whitespaces = False
    scores = _setting(model, "scores") or [0] * len(tokens)
    for text, score, kind in zip(tokens, scores, kinds, strict=True):
        # Special tokens stay UNUSED here. The caller adds them, with their stripping rules.
        proto.pieces.add(
            piece=text, score=score, type=kind if kind == TokenType.NORMAL else TokenType.UNUSED
        )
    return from_sentencepiece(proto.SerializeToString(), {})


def _byte_level(model: GgufModel, tokens: list[str]) -> Tokenizer:
    if (name := _setting(model, "pre")) not in _WORD_PATTERNS:
        raise _unknown(model, name or "BPE with no rules for words")
    ids = {text: id_ for id_, text in enumerate(tokens)}
    pairs = (merge.partition(" ")[::2] for merge in _setting(model, "merges", []))
    merges = [(left, right) for left, right in pairs if {left, right, left + right} <= ids.keys()]
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=name in _LIKE_LLAMA_3))
    if _setting(model, "normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in _WORD_PATTERNS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _setting(model: GgufModel, key: str, default: Any = None) -> Any:
    return model.get(f"tokenizer.ggml.{key}", default)


def _unknown(model: GgufModel, kind: object) -> UnsupportedModel:
    return UnsupportedModel(
        f"{model.name} has a tokenizer of an unknown kind ({kind!s:.40}). Give the original "
        "checkpoint or an OpenVINO IR of it."
    )
