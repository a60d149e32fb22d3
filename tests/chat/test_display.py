import json
import logging

from pipeline.chat.display import Display
from pipeline.cli import printable
from pipeline.reply import Piece


def test_only_the_answer_goes_to_standard_output(capsys):
    display = Display()
    for piece in (Piece(reasoning="hm\x1b"), Piece(text="\x1b]0;title\x07a\r\n\t\x9b")):
        display.piece(piece)
    display.note("done")
    assert capsys.readouterr() == ("\\u001b]0;title\\u0007a\n\t\\u009b\n", "hm\\u001b\ndone\n")


def test_a_status_line_waits_for_the_end_of_the_reply(capsys):
    display, record = Display(markdown=True), logging.makeLogRecord({"msg": "Busy"})
    assert display.make_way(record)
    for piece in (Piece(reasoning="hm"), Piece(text="**a"), Piece(text="b**")):
        display.piece(piece)
        assert not display.make_way(record)
    assert capsys.readouterr() == ("**ab**", "hm\n")
    display.end()
    assert capsys.readouterr() == ("\n", "Busy\n" * 3)


def test_escaping_keeps_the_meaning_of_json():
    document = '{"a":\r\n"\x7f\x9b é"}'
    assert json.loads(printable(document)) == json.loads(document)


def test_a_log_gets_a_few_lines_of_progress_and_none_for_a_short_prompt(capsys):
    display = Display()
    for total in (200, 8000):
        for done in (*range(32, total, 32), total):
            display.progress(done, total)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 10
    assert all("of 8,000 tokens" in line for line in lines)
