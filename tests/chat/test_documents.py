import pytest

from pipeline.cli.documents import as_message
from pipeline.errors import InvalidInput
from pipeline.text.tokenizer import MAX_CHARACTERS

TEXT = "Café 你好\nline two\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_from_any_editor(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding=encoding, newline=newline)
    assert as_message(str(tmp_path / "a.txt")) == "File a.txt:\n\nCafé 你好\nline two"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(TEXT.encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param("plain".encode("utf-16-le"), "not UTF-8", id="utf-16 without a mark"),
        pytest.param("Café".encode("cp1252"), "not UTF-8", id="cp1252"),
        pytest.param(b" \n", "no text", id="blank"),
        pytest.param(b"a" * (MAX_CHARACTERS + 1), "characters", id="huge"),
    ],
)
def test_what_is_not_usable_text_is_refused(tmp_path, content, cause):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InvalidInput, match=cause):
        as_message(str(tmp_path / "a.txt"))


@pytest.mark.parametrize("name", ["absent.txt", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(InvalidInput, match="Cannot read"):
        as_message(str(tmp_path / name))


def test_closed_standard_input_has_no_text(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InvalidInput, match="no text in standard input"):
        as_message("-")
