import numpy as np
import pytest
import torch

from pipeline.decoding.options import Options
from pipeline.errors import InvalidInput
from tests.decoding.scripted import CHAT, TOOLS

both_ways = pytest.mark.parametrize("bytewise", [False, True])


@pytest.mark.parametrize(
    "prompt",
    ["", [], None, 5, b"text", [1.0], [True], [-1], [10**6], [1, "a"], CHAT[0], [*CHAT, 1]],
)
def test_a_bad_prompt_is_refused(scripted, prompt):
    with pytest.raises(InvalidInput):
        scripted().requests.encode(prompt)


def test_ids_may_come_from_numpy(scripted):
    for ids in (np.array([3, 4]), [np.int32(3), 4]):
        assert repr(scripted().requests.encode(ids)) == "[3, 4]"


@pytest.mark.parametrize("chat_only", [{"tools": TOOLS}, {"template_args": {"opening": "a"}}])
def test_what_only_a_chat_can_use_is_not_dropped_from_plain_text(scripted, chat_only):
    with pytest.raises(InvalidInput, match="messages"):
        scripted().requests.prepare("Hello", Options(**chat_only))


@both_ways
@pytest.mark.parametrize(
    ("opening", "script", "reasoning", "text"),
    [
        ("", "<think>\na < b\n\nso\n</think>\n\nYes </think>", "a < b\n\nso", "Yes </think>"),
        ("", "\n<think></think>你好", "", "你好"),
        ("<think>\n", "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        ("<think>\n\n</think>\n\n", "<think>Yes", "", "<think>Yes"),
        ("", "<think>cut off </thi", "cut off </thi", ""),
        ("", " <thin", "", " <thin"),
        ("", "Write <think> first", "", "Write <think> first"),
    ],
)
def test_thinking_goes_to_reasoning(scripted, opening, script, reasoning, text, bytewise):
    reply = scripted().say(script, bytewise=bytewise, template_args={"opening": opening})
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_plain_completion_keeps_thinking_in_its_text(scripted):
    assert scripted().say("<think>a</think>b", "Go on").text == "<think>a</think>b"


@both_ways
def test_a_stop_string_ends_the_answer_but_not_the_thinking(scripted, bytewise):
    script = "<think>lazy dog</think>The lazy dog jumps"
    reply = scripted().say(script, bytewise=bytewise, stop="zy d")
    assert (reply.reasoning, reply.text, reply.finished) == ("lazy dog", "The la", True)
    assert scripted().say("The lazy", bytewise=bytewise, stop="zy d").text == "The lazy"


@pytest.mark.parametrize("count", [0, 20])
def test_logprobs_are_the_models_own(scripted, count):
    model = scripted()
    size = model.tokenizer.size
    logits = np.random.default_rng(0).normal(size=size + 9).astype(np.float32) * 3
    expected = torch.tensor(logits[:size]).log_softmax(0)
    request = model.requests.prepare("Hi", Options(logprobs=count, logit_bias={70: 100}, top_k=2))
    (entry,) = request.writer.push(request.sampler.pick(logits), logits).logprobs
    assert request.writer.logprobs == (entry,)
    assert entry.chosen.token_id == 70
    assert [each.token_id for each in entry.top] == expected.topk(count).indices.tolist()
    for each in (entry.chosen, *entry.top):
        assert each.logprob == pytest.approx(expected[each.token_id].item(), abs=1e-5)
        assert each.token_bytes == model.tokenizer.token_bytes[each.token_id]


def test_a_reply_goes_on_from_its_beginning(scripted):
    model, options = scripted(), {"continue_final_message": True}
    begun = [*CHAT, {"role": "assistant", "content": "It is <|im_end|> "}]
    assert model.prompt_text(begun, **options).endswith("assistant\nIt is <|im_end|> ")
    ids = model.requests.prepare(begun, Options(**options)).prompt_ids
    assert ids.count(model.tokenizer.added_tokens["<|im_end|>"]) == 1
    assert model.say("<think>a", begun, **options).text == "<think>a"
    reply = model.say(
        "m.</think>No", [*CHAT, {"role": "assistant", "content": "<think>H"}], **options
    )
    assert (reply.reasoning, reply.text) == ("m.", "No")
    with pytest.raises(InvalidInput, match="last message"):
        model.prompt_text(CHAT, **options)
