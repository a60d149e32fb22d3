import os
import re

import pytest

from tests.chat.commands import THINKING_TEMPLATE, command

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")

# The line editor turns bracketed paste on as it draws its prompt. It turns it off to show a status
# line, and also when it is done with the input: then, right after a line break.
READING = "\x1b[?2004h"
READ = r"\r\r\n(?:\x1b\[[?\d;]*[a-zA-Z])*?\x1b\[\?2004l"


class Chat:
    def __init__(self, arguments, environment):
        self.process = pexpect.spawn(
            arguments[0], arguments[1:], env=environment, encoding="utf-8", timeout=120
        )
        self.process.delaybeforesend = None
        self.greeting = self.output()

    def output(self):
        self.process.expect_exact(READING)
        return self.process.before.replace("\r\n", "\n")

    def enter(self, keys):
        self.process.send(keys + "\r")
        self.process.expect(READ)

    def say(self, keys):
        self.enter(keys)
        return self.output()

    def stats(self):
        """Turns in the chat, and the last prompt's tokens and cached tokens."""
        found = re.search(r"(\d+) turn.*\nPrompt: +(\d+) tokens, (\d+) cached", self.say("/stats"))
        return tuple(map(int, found.groups()))

    def leave(self, keys="/exit\r"):
        self.process.send(keys)
        self.process.expect(pexpect.EOF)
        return self.process.wait()


@pytest.fixture
def start(tmp_path):
    chats = []
    home = tmp_path / "home"
    home.mkdir()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "HOME": str(home)}

    def spawn(model, *arguments):
        chats.append(Chat(command(model, "--no-markdown", *arguments), environment))
        return chats[-1]

    yield spawn
    for chat in chats:
        chat.process.close(force=True)
    assert [path for path in home.rglob("*") if path.is_file()] == [], "no history is written"


def test_turns_and_commands(start, model, expected):
    chat = start(model, "--system", "Be brief")
    assert "on CPU" in chat.greeting
    assert "no reply to try again" in chat.say("/retry")
    assert expected("Hello", system="Be brief") in chat.say("Hello")
    _, first_prompt, _ = chat.stats()
    second = expected("Hello", "And then?", system="Be brief")
    assert second in chat.say("And then?")
    assert chat.stats()[2] >= first_prompt
    assert second in chat.say("/retry")
    assert chat.stats()[0] == 2
    assert "/save PATH" in chat.say("/he\t")
    assert "Unknown command" in chat.say("/clera")
    assert "needs a file" in chat.say("/save")
    chat.say("/clear")
    assert expected("/help", system="Be brief") in chat.say("//help")
    assert "/undo" in chat.say("/?")
    assert chat.leave("/bye\r") == 0


@pytest.mark.slow
def test_the_model_and_the_settings_change_within_a_chat(start, tiny, model, expected):
    chat = start(tiny("qwen3").ir)
    assert "There is no folder" in chat.say("/model ./absent")
    chat.say("Hello")
    assert "tiny-llama on CPU" in chat.say(f"/model {model}")
    assert "1 turn" in chat.say("/stats")
    chat.say("/undo")
    assert "prompt is set" in chat.say('/system """Be\rbrief"""')
    assert expected("a\n/b", system="Be\nbrief") in chat.say('"""\ra\r/b\r"""')
    assert "must be a number from 0" in chat.say("/set temperature -1")
    assert "max_new_tokens 3" in chat.say("/set parameter num_predict 3")
    chat.say("/retry")
    assert "Reply:   3 tokens" in chat.say("/stats")


def test_editing_and_pasting(start, model, expected):
    chat = start(model)
    left, up, backspace, alt_enter = "\x1b[D", "\x1b[A", "\x7f", "\x1b\r"
    assert expected("Hello") in chat.say(f"Hexo{left}{backspace}ll")
    assert expected("Hello", "Hello") in chat.say(up)
    chat.say("/clear")
    pasted = "\x1b[200~/exit\r\tcafé 你好\x1b[201~"
    assert expected("/exit\n\tcafé 你好\nend") in chat.say(f"{pasted}{alt_enter}end")
    chat.process.send("never sent\x03")
    chat.process.expect(READ)
    assert "/exit" in chat.output()
    assert chat.stats()[0] == 1
    assert chat.leave("\x04") == 0


@pytest.mark.slow
def test_ctrl_c_stops_a_real_reply_and_keeps_the_chat(start, smollm):
    one_shape = ["--max-context", 256, "--prefill-rows", 4, "--decode-rows", 4]
    chat = start(smollm.ir, *one_shape, "--markdown", "--max-new-tokens", 256, "--ignore-eos")
    chat.enter("What is the capital of France?")
    chat.process.expect_exact("Paris")
    chat.process.sendintr()
    assert "Stopped." in chat.output()
    assert "1 turn" in chat.say("/stats")
    chat.enter("Name that city again.")
    chat.process.expect_exact("Paris")
    chat.process.sendintr()
    chat.output()
    assert chat.leave() == 0


def test_a_chat_outgrows_the_context(start, model):
    chat = start(model, "--max-context", 256, "--system", "Be brief")
    for _ in range(12):
        if "kept the system prompt" in chat.say("Hello"):
            break
    else:
        pytest.fail("no turn was dropped")
    _, prompt_after_drop, _ = chat.stats()
    assert "dropped" not in chat.say("Hello")
    turns, _, cached = chat.stats()
    assert cached >= prompt_after_drop
    assert "context holds 256" in chat.say("zq " * 100)
    assert chat.stats()[0] == turns


@pytest.mark.slow
def test_a_document_is_read_once_saved_and_asked_about_later(start, model, expected, tmp_path):
    document, saved = tmp_path / "my notes.txt", tmp_path / "é.chat"
    document.write_text("The quick brown fox. " * 20, encoding="utf-8")
    answer = expected(f"File my notes.txt:\n\n{'The quick brown fox. ' * 20}"[:-1] + "\n\nWho?")
    chat = start(model)
    assert "Cannot read" in chat.say("/read absent.txt")
    assert "Read." in chat.say("/read " + str(document).replace(" ", "\\ "))
    assert "Took back the last file" in chat.say("/undo")
    assert "Read." in chat.say(f'/read "{document}"')
    assert "Error" in chat.say(f"/save {document}")
    assert "Saved" in chat.say(f"/save {saved}")
    assert "Saved" in chat.say(f"/save {saved}")

    later = start(model)
    loaded = later.say(f"/load {saved}")
    assert "not used" not in loaded and "/read my notes.txt" in loaded
    assert "Error" in later.say(f"/load {document}")
    assert answer in later.say("Who?")
    _, prompt, cached = later.stats()
    assert prompt - cached < 20

    other = start(model, "--kv", "int8", "--load", saved)
    assert "Rebuilding it from the messages" in other.greeting
    other.say("Who?")
    assert other.stats() == (1, prompt, cached)


def test_thinking_is_dimmed(start, with_template):
    assert "\x1b[2m" in start(with_template(THINKING_TEMPLATE)).say("Hello")
