"""Rewrites an exported tokenizer into a graph that encodes plain text.

An exported tokenizer always splits on control tokens, may truncate, and loses a trailing NUL.
The rewritten graph keeps only its middle: normalisation, cutting into words, and the vocabulary.
It takes UTF-8 spans and returns their ids, and no text can make it return a control token.
"""

import numpy as np
import openvino as ov
import openvino.opset15 as ops
from openvino.utils.node_factory import NodeFactory

from pipeline.text import tokenizer_ir as ir
from pipeline.text.extension import compile_tokenizer, library_path

_VOCABULARY_OPERATIONS = ("BPETokenizer", "UnigramTokenizer")


def plain_graph(encoder: ov.Model, added_ids: set[int]) -> tuple[ov.Model, bool]:
    """Modifies ``encoder``. Also says whether the caller must now add a text's dummy space."""
    _remove_splitting(encoder)
    adds_first_space = _remove_first_space(encoder)
    vocabulary = ir.only(encoder, *_VOCABULARY_OPERATIONS)
    if vocabulary.get_type_name() == "BPETokenizer":
        # Its cache is bounded in words, not bytes, so long words would make it grow.
        vocabulary.set_attribute("cache_capacity", 0)
        _hide_tokens(vocabulary, added_ids)
        if vocabulary.get_attributes()["byte_fallback"]:
            _cut_byte_names(vocabulary)
    return _on_spans(encoder, vocabulary), adds_first_space


def surrounding_ids(encoder: ov.Model) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text, such as BOS."""
    vocabulary = ir.only(encoder, *_VOCABULARY_OPERATIONS)
    probe = ov.Model(
        [encoder.output("input_ids").get_node().input_value(0), vocabulary.output(2)],
        encoder.get_sinks(),
        encoder.get_parameters(),
    )
    outputs = compile_tokenizer(probe)(["a"])
    whole, inner = outputs[0][0].tolist(), outputs[1].tolist()
    start = next(at for at in range(len(whole)) if whole[at : at + len(inner)] == inner)
    return whole[:start], whole[start + len(inner) :]


def _remove_splitting(encoder: ov.Model) -> None:
    """Gives the split on control tokens a pattern that never matches."""
    split = ir.only(encoder, "SpecialTokensSplit")
    split.input(len(split.inputs()) - 1).replace_source_output(_pattern(r"\A(\z)."))


def _remove_first_space(encoder: ov.Model) -> bool:
    """Remove a dummy space that is meant for the start of the whole text only, if there is one."""
    node = ir.only(encoder, "SpecialTokensSplit").input_value(4).get_node()
    found = node.get_type_name() == "RegexNormalization" and ir.searched_for(node)[:3] == b"(^)"
    for index in range(3 if found else 0):
        node.output(index).replace(node.input_value(index))
    return found


def _hide_tokens(bpe: ov.Node, ids: set[int]) -> None:
    """Give added tokens names that are not UTF-8, because the operation also finds them by name."""
    vocabulary, ordinary, count = ir.strings(bpe, 5), ir.merged_entries(bpe), len(bpe.inputs())

    def rename(id_: int, name: bytes) -> bytes:
        is_character = len(name.decode(errors="replace")) == 1
        return b"\xff%d" % id_ if id_ in ids and name not in ordinary and not is_character else name

    _set_strings(bpe, 5, [rename(id_, name) for id_, name in enumerate(vocabulary)])
    if count in (15, 18):
        listed = zip(ir.constant(bpe, count - 1).tolist(), ir.strings(bpe, count - 4), strict=True)
        _set_strings(bpe, count - 4, [rename(id_, name) for id_, name in listed])


def _cut_byte_names(bpe: ov.Node) -> None:
    """Cut SentencePiece-style text inside "<0x41>", which would be read as the byte it names."""
    factory = NodeFactory()
    factory.add_extension(library_path())
    split = factory.create(
        "RegexSplit",
        [*bpe.input_values()[:5], _pattern("<(?=0x[0-9A-F]{2}>)")],
        {"behaviour": "mergedwithprevious", "invert": False, "max_splits": -1},
    )
    for index in range(5):
        bpe.input(index).replace_source_output(split.output(index))


def _on_spans(encoder: ov.Model, vocabulary: ov.Node) -> ov.Model:
    spans = [ops.parameter([-1], kind) for kind in (np.int32, np.int32, np.uint8)]
    for output, span in zip(ir.only(encoder, "StringTensorUnpack").outputs(), spans, strict=True):
        output.replace(span.output(0))
    return ov.Model(vocabulary.outputs(), spans, "plain_text")


def _set_strings(node: ov.Node, first: int, strings: list[bytes]) -> None:
    for index, array in enumerate(ir.pack(strings), first):
        node.input(index).replace_source_output(ops.constant(array).output(0))


def _pattern(text: str) -> ov.Output:
    return ops.constant(np.frombuffer(text.encode(), np.uint8).copy()).output(0)
