"""Find a usable tokenizer IR for a model, converting it again where the folder's will not do."""

import logging
import re
from pathlib import Path

from pipeline.errors import MissingExtra, ModelUnavailable
from pipeline.sources import child, conversion, files, ir
from pipeline.store import Store

log = logging.getLogger(__name__)

# Early IRs wrap SentencePiece whole, or lack the split that keeps control tokens out of text.
# One that merely truncates will do: the text stage leaves that step out.
_NEEDED_OPERATIONS = {
    files.TOKENIZER: (b"BPETokenizer|UnigramTokenizer", b"SpecialTokensSplit"),
    files.DETOKENIZER: (b"VocabDecoder",),
}


def find_tokenizer(name: str, folder: Path, store: Store) -> Path:
    """The folder that holds the tokenizer's and the detokenizer's IR."""
    fault = _fault(folder)
    if fault is None:
        return folder
    names = files.names_in(folder)
    if names.isdisjoint(files.VOCABULARIES):
        raise ModelUnavailable(
            f"The tokenizer IR of {name} is {fault}, and there is no tokenizer.json to make one "
            f"from. Copy the original model's tokenizer files into {folder}."
        )

    def build(output: Path) -> None:
        if not child.can_run():
            raise MissingExtra(f"The tokenizer IR of {name} is {fault}. Making one", "export")
        log.info("The tokenizer IR of %s is %s. Making one...", name, fault)
        child.run(name, conversion.convert_tokenizer, folder, output)

    sources = names.intersection([files.CONFIG, *files.TOKENIZER_SOURCES])
    key = ["tokenizer", {source: store.content_hash(folder / source) for source in sources}]
    return store.fetch("exports", key, build, label=f"the tokenizer IR of {name}")


def _fault(folder: Path) -> str | None:
    for name, operations in _NEEDED_OPERATIONS.items():
        graph = folder / name
        if not ir.is_whole(graph):
            return "damaged" if graph.exists() else "missing"
        xml = graph.read_bytes()
        if not all(re.search(b' type="(%s)"' % operation, xml) for operation in operations):
            return "too old"
    return None
