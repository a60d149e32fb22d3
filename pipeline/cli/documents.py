"""The text of files, folders and piped input."""

import glob
import io
import logging
import os
import stat
import sys
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from pipeline.api import MAX_CHARACTERS
from pipeline.errors import InvalidInput

log = logging.getLogger(__name__)

STANDARD_INPUT = "-"
MAX_FILES = 1000
MAX_CORPUS_FILES, MAX_CORPUS_CHARACTERS = 200_000, 500_000_000
MAX_DOCUMENT_BYTES = 500_000_000  # of a PDF or a .docx, which may be mostly pictures
_MOST_XML_BYTES = 100_000_000
_MOST_NAMED = 5  # files or pages, in a note


class TooLong(InvalidInput):
    def __init__(self, name: str, limit: int, unit: str = "characters") -> None:
        super().__init__(
            f"There are more than {limit:,} {unit} in {name}, which is far more than can be used. "
            "Give a part of it."
        )


def as_messages(path: str) -> list[str]:
    """Each file under its name, so that a question can refer to it. ``path`` may be a pattern."""
    if path == STANDARD_INPUT:
        return [read_document(path)]
    if not (path := os.path.expanduser(path)):  # noqa: PTH111 (Path's can raise)
        raise InvalidInput("The path is empty. Name a file.")
    if not Path(path).is_dir() and (os.path.lexists(path) or glob.escape(path) == path):
        return [f"File {Path(path).name}:\n\n{read_document(path)}"]
    texts = (f"File {name}:\n\n{text}" for name, text in _documents(path, MAX_FILES))
    return list(_within_limit(texts, path))


def documents_in(path: str, without: str | None = None) -> Iterator[tuple[str, str]]:
    """The name and the text of each file in a folder or of a pattern, but not in ``without``."""
    skipped = Path(os.path.realpath(os.path.expanduser(without))) if without else None  # noqa: PTH111
    total, path = 0, os.path.expanduser(path)  # noqa: PTH111
    for name, text in _documents(path, MAX_CORPUS_FILES, skipped):
        if (total := total + len(text)) > MAX_CORPUS_CHARACTERS:
            raise TooLong(path, MAX_CORPUS_CHARACTERS)
        yield name, text


def read_document(path: str) -> str:
    reader = {".pdf": _pdf_text, ".docx": _docx_text}.get(Path(path).suffix.lower())
    try:
        text = reader(path) if reader else read_text(path)
    except InvalidInput:
        raise
    except Exception as error:  # a parser can fail in any way
        raise InvalidInput(f"Cannot read {path}: it is damaged or locked ({error}).") from error
    if len(text) > MAX_CHARACTERS:
        raise TooLong(path, MAX_CHARACTERS)
    if not text.strip():
        raise InvalidInput(f"There is no text in {_name(path)}.")
    return text.rstrip()


def read_text(path: str, max_characters: int = MAX_CHARACTERS) -> str:
    import chardet

    if not (data := _read_bytes(path, 4 * max_characters + 4)):
        return ""
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(data, encoding_era=era, max_bytes=len(data))["encoding"]
    refusal = InvalidInput(f"Cannot read {_name(path)}: it is not text, a PDF or a .docx file.")
    if encoding is None:
        raise refusal
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read(max_characters + 1)
    except UnicodeError as error:
        raise InvalidInput(
            f"Cannot read {_name(path)}: a part of it is not {encoding}. Save it in UTF-8."
        ) from error
    if "\0" in text:
        raise refusal
    if len(text) > max_characters:
        raise TooLong(_name(path), max_characters)
    if not encoding.lower().startswith(("utf", "ascii")):
        log.info("%s is not UTF-8, and seems to be %s. It is read so.", _name(path), encoding)
    return text


def is_input_redirected() -> bool:
    """Whether standard input is a pipe or a file, and neither a terminal nor the null device."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _matches(path: Path) -> Iterator[Path]:
    """The paths in a folder or of a pattern. Hidden ones count only if the pattern names them."""
    folder = next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112
    pattern = "**/*" if folder == path else path.relative_to(folder).as_posix()
    found, names_hidden = folder.glob(pattern), "/." in f"/{pattern}"
    return (f for f in found if names_hidden or "/." not in f"/{f.relative_to(folder).as_posix()}")


def _documents(path: str, most: int, skipped: Path | None = None) -> Iterator[tuple[str, str]]:
    found = filter(Path.is_file, _matches(Path(path).absolute()))
    wanted = (file for file in found if not (skipped and file.resolve().is_relative_to(skipped)))
    files = sorted(islice(wanted, most + 1))
    if len(files) > most:
        raise TooLong(path, most, "files")
    root, left_out = os.path.commonpath([file.parent for file in files] or [Path()]), []
    for file in files:
        try:
            yield file.relative_to(root).as_posix(), read_document(str(file))
        except InvalidInput as error:
            left_out.append(str(error))
    if left_out:
        log.info("Left out %d of %d files:", len(left_out), len(files))
        log.info("\n".join(left_out[:_MOST_NAMED]))
    if len(left_out) == len(files):
        raise InvalidInput(f"There is no file with text in {path}.")


def _within_limit(texts: Iterable[str], name: str) -> Iterator[str]:
    total = 0
    for text in texts:
        if (total := total + len(text)) > MAX_CHARACTERS:
            raise TooLong(name, MAX_CHARACTERS)
        yield text


def _pdf_text(path: str) -> str:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each flaw that it gets past
    reader = pypdf.PdfReader(io.BytesIO(_read_bytes(path, MAX_DOCUMENT_BYTES)))
    pages = list(_within_limit((page.extract_text().strip() for page in reader.pages), path))
    if not any(pages):
        raise InvalidInput(f"{path} has no text. If it is a scan, run it through OCR first.")
    if blank := [str(number) for number, page in enumerate(pages, 1) if not page]:
        listed = ", ".join(blank[:_MOST_NAMED]) + (", ..." if len(blank) > _MOST_NAMED else "")
        log.info("These pages of %s have no text, and may be scans: %s", path, listed)
    return "\n\n".join(filter(None, pages))


def _docx_text(path: str) -> str:
    from docx2python import docx2python

    file = io.BytesIO(_read_bytes(path, MAX_DOCUMENT_BYTES))
    parts = zipfile.ZipFile(file).infolist()
    if sum(part.file_size for part in parts if part.filename.endswith(".xml")) > _MOST_XML_BYTES:
        raise TooLong(path, _MOST_XML_BYTES, "bytes of text and markup")
    with docx2python(file, duplicate_merged_cells=False) as document:
        return document.text.strip()


def _read_bytes(path: str, limit: int) -> bytes:
    is_file = path != STANDARD_INPUT
    if not is_file and sys.stdin is None:  # closed by whoever started the command
        return b""
    try:
        with open(path if is_file else sys.stdin.fileno(), "rb", closefd=is_file) as stream:
            size = os.fstat(stream.fileno()).st_size  # says nothing of a pipe
            if size > limit or len(data := stream.read(limit + 1)) > limit:
                raise TooLong(_name(path), limit, "bytes")
    except OSError as error:
        raise InvalidInput(f"Cannot read {_name(path)}: {error.strerror}.") from error
    return data


def _name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path
