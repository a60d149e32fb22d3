"""Tokenizers of each common kind, exported, with transformers' own beside them."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import openvino as ov
from openvino_tokenizers import convert_tokenizer
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pipeline.store import Store
from pipeline.text.tokenizer import Tokenizer as PipelineTokenizer
from tests.support.folders import model_files

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the user asks the assistant a question.",
    "def main():\n    return a <s or b> c  # it's   spaced\n\n\nHello there! héllo 你好 <| |> <s",
] * 4
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>"]
TURNS = ["<|im_start|>", "<|im_end|>"]
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sentencepiece_style(prefix):
    """Byte-fallback BPE, whose dummy space goes before the first text, every text or none."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=150, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*learned["vocab"], "▁▁"]
    merges = [*map(tuple, learned["merges"]), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    spaces = normalizers.Replace(" ", "▁")
    if prefix == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif prefix == "every":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    else:
        backend.normalizer = spaces
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (prefix != "none"))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.add_special_tokens([AddedToken(turn, rstrip=prefix == "every") for turn in TURNS])
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    backend.add_tokens([AddedToken(text, normalized=False) for text in [*MARKERS, "<table>"]])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        model_max_length=64,
    )


def qwen_style():
    """Byte-level BPE with Unicode normalisation, and markers that are not special tokens."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens(TURNS)
    backend.add_tokens([AddedToken(text, normalized=False) for text in [*MARKERS, "<table>"]])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def downloaded(hub_id):
    try:
        return AutoTokenizer.from_pretrained(hub_id, local_files_only=True)
    except OSError:
        return AutoTokenizer.from_pretrained(hub_id)


KINDS = {
    "smollm": functools.partial(downloaded, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": functools.partial(downloaded, "distilbert/distilgpt2"),
    "qwen": qwen_style,
    "mistral": functools.partial(sentencepiece_style, "first"),
    "phi3": functools.partial(sentencepiece_style, "every"),
    "gemma": functools.partial(sentencepiece_style, "none"),
}


def export(reference, folder: Path):
    reference.save_pretrained(folder)
    tokenizer, detokenizer = convert_tokenizer(reference, with_detokenizer=True, truncation=True)
    ov.save_model(tokenizer, folder / "openvino_tokenizer.xml")
    ov.save_model(detokenizer, folder / "openvino_detokenizer.xml")


@dataclass(frozen=True)
class Pair:
    ours: PipelineTokenizer
    reference: PreTrainedTokenizerFast
    folder: Path


_scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


@functools.cache
def pair(kind):
    """Shared by every test. Its IR truncates, as some that people download do."""
    folder = Path(_scratch.name, kind)
    reference = KINDS[kind]()
    export(reference, folder)
    return Pair(PipelineTokenizer(model_files(folder), Store()), reference, folder)
