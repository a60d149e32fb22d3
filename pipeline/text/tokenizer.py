"""Text to token ids and back."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import openvino as ov

from pipeline.errors import InvalidInput, ModelUnavailable
from pipeline.sources import ModelFiles, declarations, tokenizer_file
from pipeline.sources.files import SENTENCEPIECE_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS
from pipeline.store import Store
from pipeline.text import tokenizer_ir as ir
from pipeline.text.agreement import agreed_characters
from pipeline.text.encoders import Encoder, FileEncoder, IrEncoder
from pipeline.text.extension import load_extension
from pipeline.text.literals import well_formed
from pipeline.text.tokenizer_graph import plain_graph
from pipeline.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MAX_CHARACTERS = 4_000_000  # about a million tokens

_GRAPH, _GRAPH_FACTS = "plain.xml", "plain.json"
# The modules whose code decides what ``_derive`` writes, and so is part of its cache key.
_MAKERS = (
    "agreement",
    "encoders",
    "literals",
    "tokenizer",
    "tokenizer_graph",
    "tokenizer_ir",
    "vocabulary",
)


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidInput(
            f"The prompt has more than {MAX_CHARACTERS:,} characters, which is far beyond any "
            "context. Shorten it."
        )


class Tokenizer:
    """A model's tokenizer. Any thread may use it.

    The ids are those of the model's own file. Its IR, which is smaller and quicker to load, takes
    the texts for which it has been shown to agree.
    """

    def __init__(self, files: ModelFiles, store: Store) -> None:
        self._name, self._files, self._store = files.name, files, store
        self._key = _key(files, store)
        self._folder = self._fetch()
        self._vocabulary = vocabulary = Vocabulary.load(self._folder)
        self._ir, self._not_for_ir = None, re.compile("")
        if (self._folder / _GRAPH).exists():
            load_extension()
            adds_space, not_for_ir = json.loads((self._folder / _GRAPH_FACTS).read_bytes())
            self._ir = IrEncoder(vocabulary, self._folder / _GRAPH, adds_space)
            self._not_for_ir = re.compile(not_for_ir)
        self._encoder_for("")  # now, so that the first prompt does not wait

        self.identity = self._folder.name
        entries = len(vocabulary.offsets) - 1
        # Gemma 3's text models have no row for the last id, which stands for an image.
        self.size: int = min(entries, files.text_config.get("vocab_size") or entries)
        self.drops_first_space = vocabulary.drops_first_space
        self.added_tokens = {token.text: token.id for token in vocabulary.added}
        self.control_ids = frozenset(
            t.id for t in vocabulary.added if t.control or t.id >= self.size
        )
        ends = declarations.end_ids(files, self.added_tokens)
        self.end_ids = frozenset(id_ for id_ in ends if id_ < self.size)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id spells in the middle of a text."""
        return self._vocabulary.entries()[: self.size]

    def spell(self, token_id: int) -> bytes:
        """One entry of ``token_bytes``. An id that only pads the output layer spells nothing."""
        if not 0 <= token_id < self.size:
            return b""
        offsets = self._vocabulary.offsets
        return self._vocabulary.spellings[offsets[token_id] : offsets[token_id + 1]]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of ``text``, in which a control token's spelling is that token."""
        check_length(len(text))
        text = well_formed(text)
        [ids] = self._encoder_for(text).encode([text])
        if not add_special_tokens:
            return ids
        before, after = self._vocabulary.before, self._vocabulary.after
        return ([] if ids[: len(before)] == before else before) + ids + after

    def encode_marked(self, text: str, mark: str) -> list[int]:
        """Look for added tokens first and remove ``mark`` second, so that a mark breaks one."""
        return self._encoder_for(text.replace(mark, "")).encode_marked(text, mark)

    def check_known(self, ids: list[int]) -> None:
        if (highest := max(ids, default=0)) >= self.size:
            text = self._vocabulary.entries()[highest].decode(errors="replace")
            raise InvalidInput(
                f"The prompt holds {text!r}, which is a token ({highest}) that the tokenizer of "
                f"{self._name} has and the model itself lacks. Remove it."
            )

    def decode(self, ids: Iterable[int], control_tokens: bool = False) -> str:
        spelled = b"".join(
            self.spell(i) for i in ids if control_tokens or i not in self.control_ids
        )
        text = spelled.decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def _encoder_for(self, text: str) -> Encoder:
        return self._ir if self._ir and not self._not_for_ir.search(text) else self._file

    @cached_property
    def _file(self) -> FileEncoder:
        import tokenizers

        # This may be long after the start, when someone has emptied the cache.
        file = tokenizers.Tokenizer.from_file(str(self._fetch() / TOKENIZER_FILE))
        return FileEncoder(self._vocabulary, file)

    def _fetch(self) -> Path:
        build, label = partial(_derive, self._files), f"the tokenizer of {self._name}"
        return self._store.fetch("tokenizers", self._key, build, label=label)


def _derive(files: ModelFiles, folder: Path) -> None:
    """Writes, once for each tokenizer, all that ``Tokenizer`` loads."""
    load_extension()
    source = files.text_folder
    try:
        file = tokenizer_file.read_tokenizer(source) or tokenizer_file.read_tokenizer(files.folder)
    except ModelUnavailable:
        if (source / TOKENIZER_FILE).exists() or not files.tokenizer.exists():
            raise
        file = None  # other libraries call their files tokenizer.model too
    if file is None:
        try:
            encoder, decoder = ir.read(files.tokenizer), ir.read(files.detokenizer)
            vocabulary = Vocabulary.of_ir(encoder.clone(), decoder, source)
            graph, adds_space = plain_graph(encoder, {token.id for token in vocabulary.added})
        except ir.UnusableIr as error:
            raise ModelUnavailable(
                f"The tokenizer IR of {files.name} is {error}, and there is no {TOKENIZER_FILE}. "
                f"Copy the original model's tokenizer files into {source}."
            ) from error
        not_for_ir = "(?!)"
    else:
        log.info("Checking the tokenizer of %s (once)...", files.name)
        vocabulary, agreed = Vocabulary.of_file(file, source), ""
        (folder / TOKENIZER_FILE).write_text(file.to_str(), encoding="utf-8")
        with suppress(ir.UnusableIr, RuntimeError):
            added_ids = {token.id for token in vocabulary.added}
            graph, adds_space = plain_graph(ir.read(files.tokenizer), added_ids)
            encoders = IrEncoder(vocabulary, graph, adds_space), FileEncoder(vocabulary, file)
            agreed = agreed_characters(*encoders, vocabulary)
        not_for_ir = agreed and f"[^{agreed}]"
    vocabulary.save(folder)
    if not_for_ir:
        ov.save_model(graph, folder / _GRAPH, compress_to_fp16=False)
        (folder / _GRAPH_FACTS).write_text(json.dumps([adds_space, not_for_ir]), encoding="utf-8")


def _key(files: ModelFiles, store: Store) -> object:
    graphs = [files.tokenizer, files.detokenizer]
    paths = [
        *graphs,
        *(graph.with_suffix(".bin") for graph in graphs),
        files.folder / TOKENIZER_FILE,
    ]
    names = (TOKENIZER_FILE, SENTENCEPIECE_FILE, *TOKENIZER_SETTINGS)
    paths += [files.text_folder / name for name in names]
    hashes = [store.content_hash(path) if path.is_file() else None for path in paths]
    code = [Path(__file__).with_name(f"{name}.py") for name in _MAKERS]
    code += [Path(str(module.__file__)) for module in (declarations, tokenizer_file)]
    return [store.code_hash(code), ov.__version__, hashes]
