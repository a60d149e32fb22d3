import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.text.stream import TextStream
from tests.text.vocabularies import KINDS, pair


def pieces(tokenizer, context, ids, keep=frozenset()):
    stream = TextStream(tokenizer, context, keep)
    return [*map(stream.push, ids), stream.finish()]


@pytest.mark.parametrize("kind", KINDS)
def test_characters_split_over_tokens_arrive_whole(kind):
    tokenizer, text = pair(kind).ours, "Hi 👩‍👩‍👧 龘你好 , it 's  spaced .\n"
    streamed = pieces(tokenizer, [], tokenizer.encode(text))
    assert "" in streamed[1:-1]
    assert "".join(streamed) == text


@pytest.mark.parametrize("kind", ["smollm", "mistral", "gemma"])
@settings(derandomize=True, deadline=None)
@given(ids=st.lists(st.integers(0, 450), max_size=12))
def test_any_tokens_join_to_a_one_shot_decode(kind, ids):
    tokenizer = pair(kind).ours
    assert "".join(pieces(tokenizer, [], ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_continuation_joins_its_prompt_wherever_it_is_cut(kind):
    tokenizer, text = pair(kind).ours, "The fox 😀 jumps"
    ids = tokenizer.encode(text)
    for cut in range(len(ids)):
        shown = tokenizer.decode(ids[:cut]).removesuffix("\ufffd")
        assert shown + "".join(pieces(tokenizer, ids[:cut], ids[cut:])) == text


def test_a_reply_does_not_start_with_the_dummy_space():
    tokenizer = pair("phi3").ours
    reply = tokenizer.encode("The fox", add_special_tokens=False)
    assert "".join(pieces(tokenizer, tokenizer.encode("a<|im_start|>"), reply)) == "The fox"


def test_control_tokens_are_dropped_unless_kept():
    tokenizer = pair("qwen").ours
    ids = tokenizer.encode("<|im_start|><think>a<|im_end|>")
    assert "".join(pieces(tokenizer, [], ids)) == "<think>a"
    assert "".join(pieces(tokenizer, [], ids, frozenset(ids[:1]))) == "<|im_start|><think>a"
