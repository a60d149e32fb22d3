"""What each token spells, as a table that is read out of the exported detokenizer."""

import openvino as ov

from pipeline.text import tokenizer_ir as ir


def read_spellings(decoder: ov.Model) -> tuple[list[bytes], bool]:
    """The bytes of each id in the middle of a text, and whether a text's first space is a dummy."""
    spellings = ir.strings(ir.only(decoder, "VocabDecoder"), 1)
    drops_first_space = False
    for node in decoder.get_ordered_ops():
        match node.get_type_name():
            case "CharsToBytes":
                spellings = _from_printable(spellings)
            case "ByteFallback":
                byte_tokens = {b"<0x%02X>" % byte: bytes([byte]) for byte in range(256)}
                spellings = [byte_tokens.get(spelling, spelling) for spelling in spellings]
            case "RegexNormalization":
                search = ir.searched_for(node)
                drops_first_space |= search.startswith((b"^ ", b"(^ )"))
                if search == ir.SPACE.encode():
                    spellings = [spelling.replace(search, b" ") for spelling in spellings]
    return spellings, drops_first_space


def _from_printable(spellings: list[bytes]) -> list[bytes]:
    """Undo GPT-2's mapping of bytes to printable characters, which older IRs keep."""
    moved = [*range(33), *range(127, 161), 173]
    table = dict(enumerate(moved, 256))
    return [text.decode().translate(table).encode("latin-1", "replace") for text in spellings]
