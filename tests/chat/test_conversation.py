import pytest

from pipeline.chat.conversation import Conversation
from pipeline.errors import ContextOverflow, InvalidInput

SYSTEM = ({"role": "system", "content": "s" * 20},)


def count(chat):
    return sum(len(message["content"]) for message in chat.messages)


def answered(chat, text="a" * 10):
    return chat.with_messages({"role": "assistant", "content": text})


def test_a_long_chat_drops_whole_turns_seldom_and_keeps_the_system_prompt():
    chat, drops = Conversation(SYSTEM), 0
    for turn in range(500):
        asked = chat.with_texts(f"{turn:10}")
        fitted = asked.fitted(count, 400, reply_room=50)
        drops += fitted != asked
        assert count(fitted) <= 350
        assert fitted.system == SYSTEM
        assert fitted.history == asked.history[-len(fitted.history) :]
        assert fitted.history[0]["role"] == "user"
        chat = answered(fitted)
    assert 0 < drops <= 500 // 8


def test_a_message_may_fill_the_context_but_not_exceed_it():
    chat = answered(Conversation(SYSTEM).with_texts("earlier"))
    assert count(chat.with_texts("x" * 80).fitted(count, 100, reply_room=25)) == 100
    with pytest.raises(ContextOverflow, match=r"101 tokens.* 100"):
        chat.with_texts("x" * 81).fitted(count, 100, reply_room=25)


def test_a_file_and_its_question_are_one_turn():
    chat = answered(Conversation().with_texts("file", "question"), "answer").with_texts("more")
    assert chat.turn_starts == [0, 3]
    assert [message["content"] for message in chat.as_chat()] == [
        "file\n\nquestion",
        "answer",
        "more",
    ]
    assert chat.as_text() == "file\nquestionanswer\nmore"


def test_messages_make_a_round_trip():
    chat = answered(Conversation(SYSTEM).with_texts("file", "question"))
    assert Conversation.from_messages(chat.messages) == chat


@pytest.mark.parametrize("messages", [None, "text", [3], [{"role": "user"}]])
def test_other_data_is_no_chat(messages):
    with pytest.raises(InvalidInput, match="no chat"):
        Conversation.from_messages(messages)
