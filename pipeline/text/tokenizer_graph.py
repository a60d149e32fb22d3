"""Derive, once per tokenizer, a graph that encodes plain text and a table that decodes it.

An exported tokenizer always splits on control tokens, may truncate, and loses a trailing NUL.
The derived graph keeps only its middle: normalisation, cutting into words, and the vocabulary.
It takes UTF-8 spans and returns their ids, and no text can make it return a control token.
"""

import json
import re
from dataclasses import astuple
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as ops
from openvino.utils.node_factory import NodeFactory

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.sources import ModelFiles
from pipeline.text.declarations import added_tokens, spaces_first_text_only
from pipeline.text.extension import compile_tokenizer, library_path

FORMAT = 3  # raise it when what is derived changes
GRAPH, SPELLINGS, OFFSETS, FACTS = "plain.xml", "spellings.bin", "offsets.npy", "facts.json"

_VOCABULARY_OPERATIONS = ("BPETokenizer", "UnigramTokenizer")
_SPACE = "▁"  # how SentencePiece writes one
_CONVERT_AGAIN = (
    "Convert it again with: convert_tokenizer ORIGINAL_MODEL --with-detokenizer -o MODEL_FOLDER"
)


def derive(files: ModelFiles, core: ov.Core, folder: Path) -> None:
    encoder, decoder = _read(core, files.tokenizer), _read(core, files.detokenizer)
    spellings, drops_first_space = _spellings(decoder)
    added = added_tokens(files.folder, spellings)
    spellings += [b""] * (max((token.id + 1 for token in added), default=0) - len(spellings))
    for token in added:
        spellings[token.id] = token.text.replace(_SPACE, " ").encode()

    before, after = _surrounding_ids(core, encoder.clone())
    _remove_splitting(encoder)
    adds_first_space = _remove_first_space(encoder, spaces_first_text_only(files.folder))
    _correct_white_space(encoder)
    vocabulary = _only(encoder, *_VOCABULARY_OPERATIONS)
    if vocabulary.get_type_name() == "BPETokenizer":
        _hide_tokens(vocabulary, {token.id for token in added})
        if vocabulary.get_attributes()["byte_fallback"]:
            _cut_words(vocabulary)
    ov.save_model(_on_spans(encoder, vocabulary), folder / GRAPH, compress_to_fp16=False)

    (folder / SPELLINGS).write_bytes(b"".join(spellings))
    np.save(folder / OFFSETS, _offsets(spellings))
    facts = {
        "added": [astuple(token) for token in added],
        "before": before,
        "after": after,
        "adds_first_space": adds_first_space,
        "drops_first_space": drops_first_space,
    }
    (folder / FACTS).write_text(json.dumps(facts), encoding="utf-8")


def pack(strings: list[bytes]) -> list[np.ndarray]:
    """Begins, ends and bytes: how the operations take a list of strings."""
    offsets = _offsets(strings)
    return [offsets[:-1], offsets[1:], np.frombuffer(b"".join(strings), np.uint8).copy()]


def _offsets(strings: list[bytes]) -> np.ndarray:
    return np.cumsum([0, *map(len, strings)], dtype=np.int32)


def _read(core: ov.Core, file: Path) -> ov.Model:
    try:
        model = core.read_model(file)
    except RuntimeError as error:
        raise ModelUnavailable(f"OpenVINO cannot read {file}. {_CONVERT_AGAIN}") from error
    for unpack in _find(model, "StringTensorUnpack"):
        if unpack.input_value(0).get_node().get_type_name() == "Constant":
            for output, array in zip(
                unpack.outputs(), _unpacked(_constant(unpack, 0)), strict=True
            ):
                output.replace(ops.constant(array.copy()).output(0))
    return model


def _unpacked(packed: np.ndarray) -> list[np.ndarray]:
    """IRs from 2024 keep a list of strings in one array: their number, offsets, then bytes."""
    start = 4 * (int(packed[:4].view(np.int32)[0]) + 2)
    offsets = packed[4:start].view(np.int32)
    return [offsets[:-1], offsets[1:], packed[start:]]


def _find(model: ov.Model, *types: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() in types]


def _only(model: ov.Model, *types: str) -> ov.Node:
    found = _find(model, *types)
    if len(found) != 1:
        raise UnsupportedModel(
            f"The tokenizer IR is too old or of an unknown kind: it should have one "
            f"{' or '.join(types)} operation, and has {len(found)}. {_CONVERT_AGAIN}"
        )
    return found[0]


def _constant(node: ov.Node, index: int) -> np.ndarray:
    return node.input_value(index).get_node().get_data()


def _search(normalisation: ov.Node) -> bytes:
    return _constant(normalisation, len(normalisation.inputs()) - 2).tobytes()


def _strings(node: ov.Node, first: int) -> list[bytes]:
    begins, ends, data = (_constant(node, first + index) for index in range(3))
    joined = data.tobytes()
    return [joined[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]


def _set_strings(node: ov.Node, first: int, strings: list[bytes]) -> None:
    for index, array in enumerate(pack(strings), first):
        node.input(index).replace_source_output(ops.constant(array).output(0))


def _pattern(text: str) -> ov.Output:
    return ops.constant(np.frombuffer(text.encode(), np.uint8).copy()).output(0)


def _spellings(decoder: ov.Model) -> tuple[list[bytes], bool]:
    """The bytes of each id in the middle of a text, and whether a text's first space is a dummy."""
    spellings = _strings(_only(decoder, "VocabDecoder"), 1)
    drops_first_space = False
    for node in decoder.get_ordered_ops():
        match node.get_type_name():
            case "CharsToBytes":
                spellings = _from_printable(spellings)
            case "ByteFallback":
                byte_tokens = {b"<0x%02X>" % byte: bytes([byte]) for byte in range(256)}
                spellings = [byte_tokens.get(spelling, spelling) for spelling in spellings]
            case "RegexNormalization":
                search = _search(node)
                drops_first_space |= search.startswith((b"^ ", b"(^ )"))
                if search == _SPACE.encode():
                    spellings = [spelling.replace(search, b" ") for spelling in spellings]
    return spellings, drops_first_space


def _from_printable(spellings: list[bytes]) -> list[bytes]:
    """Undo GPT-2's mapping of bytes to printable characters, which older IRs keep."""
    moved = [*range(33), *range(127, 161), 173]
    table = dict(enumerate(moved, 256))
    return [text.decode().translate(table).encode("latin-1", "replace") for text in spellings]


def _surrounding_ids(core: ov.Core, encoder: ov.Model) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text, such as BOS."""
    vocabulary = _only(encoder, *_VOCABULARY_OPERATIONS)
    probe = ov.Model(
        [encoder.output("input_ids").get_node().input_value(0), vocabulary.output(2)],
        encoder.get_sinks(),
        encoder.get_parameters(),
    )
    outputs = compile_tokenizer(core, probe)(["a"])
    whole, inner = outputs[0][0].tolist(), outputs[1].tolist()
    start = next(at for at in range(len(whole)) if whole[at : at + len(inner)] == inner)
    return whole[:start], whole[start + len(inner) :]


def _remove_splitting(encoder: ov.Model) -> None:
    split = _only(encoder, "SpecialTokensSplit")
    split.input(len(split.inputs()) - 1).replace_source_output(_pattern(r"\A(\z)."))


def _remove_first_space(encoder: ov.Model, declared: bool) -> bool:
    """Remove a dummy space that is meant for the start of the whole text only, if there is one.

    New IRs add it before the split. Older ones wrongly add it after every control token too.
    """
    before_split = _only(encoder, "SpecialTokensSplit").input_value(4).get_node().get_name()
    for node in _find(encoder, "RegexNormalization"):
        if (declared or node.get_name() == before_split) and _search(node).startswith(b"(^)"):
            for index in range(3):
                node.output(index).replace(node.input_value(index))
            return True
    return False


def _correct_white_space(encoder: ov.Model) -> None:
    """Make the patterns that cut words treat white space as the original tokenizers do.

    PCRE2 counts the Mongolian vowel separator as white space, and IRs from 2024 do not leave the
    last of several spaces to the next word.
    """
    classes = {r"\s": r"\p{White_Space}", r"\S": r"\P{White_Space}"}
    for split in _find(encoder, "RegexSplit"):
        index = 6 if len(split.inputs()) == 7 else 5
        pattern = _constant(split, index).tobytes().decode()
        if pattern.endswith(r"[^\s\p{L}\p{N}]+|\s+"):
            pattern += r"(?!\S)|\s+"
        corrected = re.sub(r"\\.", lambda escape: classes.get(escape[0], escape[0]), pattern)
        split.input(index).replace_source_output(_pattern(corrected))


def _hide_tokens(bpe: ov.Node, ids: set[int]) -> None:
    """Give added tokens names that are not UTF-8, because the operation also finds them by name."""
    vocabulary = _strings(bpe, 5)
    count = len(bpe.inputs())
    if count in (14, 18):
        merges = list(zip(_strings(bpe, 8), _strings(bpe, 11), strict=True))
    else:
        merges = [merge.partition(b" ")[::2] for merge in _strings(bpe, 8)]
    ordinary = {part for left, right in merges for part in (left, right, left + right)}

    def rename(id_: int, name: bytes) -> bytes:
        is_character = len(name.decode(errors="replace")) == 1
        return b"\xff%d" % id_ if id_ in ids and name not in ordinary and not is_character else name

    _set_strings(bpe, 5, [rename(id_, name) for id_, name in enumerate(vocabulary)])
    if count in (15, 18):
        listed = zip(_constant(bpe, count - 1).tolist(), _strings(bpe, count - 4), strict=True)
        _set_strings(bpe, count - 4, [rename(id_, name) for id_, name in listed])


def _cut_words(bpe: ov.Node) -> None:
    """Cut SentencePiece-style text inside "<0x41>", which would be read as the byte it names.

    Also cut before each space that no token spans. That changes no id, and makes the operation's
    cache hold words instead of whole messages.
    """
    names = "\0".join(name.decode(errors="replace") for name in _strings(bpe, 5))
    spanned = {_SPACE, *re.findall(f"([^\0])(?={_SPACE})", names)}
    never_last = "".join(f"\\x{{{ord(character):x}}}" for character in sorted(spanned))
    last_character = f"<(?=0x[0-9A-F]{{2}}>)|[^{never_last}](?={_SPACE})"
    factory = NodeFactory()
    factory.add_extension(library_path())
    split = factory.create(
        "RegexSplit",
        [*bpe.input_values()[:5], _pattern(last_character)],
        {"behaviour": "mergedwithprevious", "invert": False, "max_splits": -1},
    )
    for index in range(5):
        bpe.input(index).replace_source_output(split.output(index))


def _on_spans(encoder: ov.Model, vocabulary: ov.Node) -> ov.Model:
    spans = [ops.parameter([-1], kind) for kind in (np.int32, np.int32, np.uint8)]
    for output, span in zip(_only(encoder, "StringTensorUnpack").outputs(), spans, strict=True):
        output.replace(span.output(0))
    return ov.Model(vocabulary.outputs(), spans, "plain_text")
