import zipfile

import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from pypdf import PdfWriter

from pipeline.cli import documents
from pipeline.cli.documents import as_messages
from pipeline.errors import InvalidInput
from pipeline.text.tokenizer import MAX_CHARACTERS

TEXT = "The café on the square isn’t open on Monday.\nA crème brûlée costs €5."
OFFICE = "http://schemas.openxmlformats.org"


def write_pdf(path, *pages):
    with rc_context({"pdf.fonttype": 42}), PdfPages(path) as pdf:
        for text in pages:
            figure = Figure()
            figure.text(0, 0.5, text)
            pdf.savefig(figure)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_from_any_editor(tmp_path, encoding, newline, caplog):
    caplog.set_level("INFO")
    (tmp_path / "a[1].txt").write_text(TEXT + "\n", encoding=encoding, newline=newline)
    assert as_messages(str(tmp_path / "a[1].txt")) == [f"File a[1].txt:\n\n{TEXT}"]
    assert ("seems to be" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела? Это обычный текст.", "cp1251"),
        ("これは日本語のテキストです。今日は天気がいい。", "shift_jis"),
        ("这是一个中文文本，今天天气很好。", "gbk"),
        ("word " * 100_000 + "é", "utf-8"),
        ("# coding: latin-1\n\x1b[31mé\x1b[0m", "utf-8"),
    ],
    ids=range(5),
)
def test_other_texts(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text, encoding)
    assert documents.read_text(str(tmp_path / "a")) == text


def test_a_pdf_and_a_scan(tmp_path, caplog):
    caplog.set_level("INFO")
    first, second = TEXT.splitlines()
    write_pdf(tmp_path / "a.PDF", first, "", second)
    assert as_messages(str(tmp_path / "a.PDF")) == [f"File a.PDF:\n\n{first}\n\n{second}"]
    assert "may be scans: 2" in caplog.text
    for password, name in (("", "open.pdf"), ("secret", "locked.pdf")):
        writer = PdfWriter(clone_from=tmp_path / "a.PDF")
        writer.encrypt(password, "owner", algorithm="AES-128")
        writer.write(tmp_path / name)
    write_pdf(tmp_path / "scan.pdf", "")
    assert first in as_messages(str(tmp_path / "open.pdf"))[0]
    for name, cause in (("scan.pdf", r"no text.*scan"), ("locked.pdf", "locked")):
        with pytest.raises(InvalidInput, match=cause):
            as_messages(str(tmp_path / name))


def test_a_docx_with_a_line_break_and_a_table(tmp_path):
    lines = "<w:br/>".join(f"<w:t>{line}</w:t>" for line in TEXT.splitlines())
    table = "<w:tbl><w:tr><w:tc><w:p><w:r><w:t>A cell</w:t></w:r></w:p></w:tc></w:tr></w:tbl>"
    body = f"<w:body><w:p><w:r>{lines}</w:r></w:p>{table}</w:body>"
    kind = f"{OFFICE}/officeDocument/2006/relationships/officeDocument"
    main = f'<Relationship Id="a" Type="{kind}" Target="word/document.xml"/>'
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as file:
        file.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{OFFICE}/package/2006/relationships">{main}</Relationships>',
        )
        word = f"{OFFICE}/wordprocessingml/2006/main"
        file.writestr(
            "word/document.xml", f'<w:document xmlns:w="{word}" xmlns:r="r">{body}</w:document>'
        )
    assert as_messages(str(tmp_path / "a.docx")) == [f"File a.docx:\n\n{TEXT}\n\nA cell"]


def test_a_folder_and_a_pattern(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO")
    folder = tmp_path / "notes [old]"
    for name in ("b.txt", "sub/a.md", ".env", ".git/config"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("Text", "utf-8")
    (folder / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    (folder / "sub" / "loop").symlink_to(folder)
    assert as_messages(str(folder)) == ["File b.txt:\n\nText", "File sub/a.md:\n\nText"]
    assert "Left out 1 of 3" in caplog.text
    assert as_messages(f"{tmp_path}/**/*.md") == ["File a.md:\n\nText"]
    monkeypatch.setattr(documents, "MAX_FILES", 2)
    with pytest.raises(InvalidInput, match="more than 2 files"):
        as_messages(str(folder))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", bytes(range(256)), "not text"),
        ("a.txt", b" \n", "no text"),
        ("a.txt", b"a" * (MAX_CHARACTERS + 1), "characters"),
        ("a.pdf", b"%PDF-1.7\n", "damaged"),
        ("a.docx", b"PK", "damaged"),
    ],
    ids=range(5),
)
def test_what_is_not_usable_text_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        as_messages(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "cause"), [("a.txt", "Cannot read"), (".", "no file"), ("*", "no file")]
)
def test_a_path_with_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InvalidInput, match=cause):
        as_messages(str(tmp_path / name))


def test_closed_standard_input_has_no_text(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InvalidInput, match="no text in standard input"):
        as_messages("-")
