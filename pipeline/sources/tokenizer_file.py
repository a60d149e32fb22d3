"""Reads a folder's tokenizer.json as it is written, or else its SentencePiece model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import ModelUnavailable, UnsupportedModel
from pipeline.sources import files
from pipeline.sources.declarations import added_tokens, tokenizer_settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPACE = "▁"  # how SentencePiece writes one


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The folder's tokenizer, with the settings' added tokens. It never truncates or pads."""
    from tokenizers import AddedToken, Tokenizer

    file = folder / files.TOKENIZER_FILE
    file = file if file.is_file() else folder / files.SENTENCEPIECE_FILE
    if not file.is_file():
        return None
    try:
        if file.name == files.TOKENIZER_FILE:
            tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
        else:
            tokenizer = from_sentencepiece(file.read_bytes(), tokenizer_settings(folder))
    except Exception as error:  # tokenizers raises no narrower kind
        raise ModelUnavailable(
            f"Cannot read {file} ({error!s:.200}). Get the model again (in a clone: git lfs pull)."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if hasattr(tokenizer.model, "dropout"):
        tokenizer.model.dropout = None

    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    size = tokenizer.get_vocab_size()
    for token in added_tokens(folder, tokenizer.token_to_id):
        found = tokenizer.token_to_id(token.text)
        if token.text not in known and token.id == (size if found is None else found):
            strips = {"lstrip": token.strips_left, "rstrip": token.strips_right}
            added = AddedToken(token.text, special=token.control, normalized=False, **strips)
            tokenizer.add_tokens([added])
            size += found is None

    if tokenizer.decode(tokenizer.encode("the cat sat").ids) == "thecatsat":
        raise UnsupportedModel(
            f"{file} drops every space, as when transformers has saved it with another model's "
            "steps. Replace it with the original model's file, or give the original model."
        )
    return tokenizer


def from_sentencepiece(content: bytes, settings: dict[str, Any]) -> Tokenizer:
    """transformers can convert one too, but leaves out the dummy space of some."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from tokenizers import AddedToken, Regex, Tokenizer, decoders
    from tokenizers import normalizers as change
    from tokenizers.pre_tokenizers import Metaspace

    model = ModelProto.FromString(content)
    spec, kinds = model.normalizer_spec, ModelProto.SentencePiece
    tokenizer = Tokenizer(_vocabulary_model(model))

    steps = [change.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(change.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    # Unless "legacy" is off, a text that follows an added token gets a dummy space too.
    if spec.add_dummy_prefix and settings.get("legacy", True):
        steps.append(change.Prepend(SPACE))
    elif spec.add_dummy_prefix:
        tokenizer.pre_tokenizer = Metaspace(prepend_scheme="first", split=False)
    tokenizer.normalizer = change.Sequence([*steps, change.Replace(" ", SPACE)])
    spelling = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", spec.add_dummy_prefix)])

    tokenizer.add_tokens(
        [
            AddedToken(piece.piece, special=piece.type != kinds.USER_DEFINED, normalized=False)
            for piece in model.pieces
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    ids = {"bos": model.trainer_spec.bos_id, "eos": model.trainer_spec.eos_id}
    used = {n: i for n, i in ids.items() if i >= 0 and settings.get(f"add_{n}_token", n == "bos")}
    tokenizer.post_processor = surrounded_by(used)
    return tokenizer


def surrounded_by(ids: dict[str, int]) -> Any:
    """The step that puts "bos" before a text and "eos" after it, if ``ids`` has them."""
    from tokenizers.processors import TemplateProcessing

    names = [name for name in ("bos", "$A", "eos") if name == "$A" or name in ids]
    return TemplateProcessing(names, special_tokens=list(ids.items()))


def _vocabulary_model(model: Any) -> Any:
    from tokenizers.models import BPE, Unigram

    spec = model.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        pieces = [(piece.piece, piece.score) for piece in model.pieces]
        return Unigram(pieces, spec.unk_id, spec.byte_fallback)
    if spec.model_type != spec.BPE:
        raise ValueError("it is neither a BPE nor a unigram model")
    ids = {piece.piece: id_ for id_, piece in enumerate(model.pieces)}
    # SentencePiece joins the neighbours that make the best piece, and among equals the leftmost.
    ranked = sorted(
        (-piece.score, -cut, piece.piece[:cut], piece.piece[cut:])
        for piece in model.pieces
        if piece.type == piece.NORMAL
        for cut in range(1, len(piece.piece))
        if piece.piece[:cut] in ids and piece.piece[cut:] in ids
    )
    merges = [(left, right) for *_, left, right in ranked]
    unknown = model.pieces[spec.unk_id].piece
    return BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback)
