"""Sampling, grammars and tools through the public API, with a model behind them."""

import json
import shutil
import subprocess
import sys

import jsonschema
import pytest
import tokenizers

from pipeline import InvalidInput, StaticLLMPipeline
from pipeline.device.call_out import CallOutExecutor
from tests.decoding.scripted import CHAT, TOOLS, WEATHER
from tests.decoding.test_structured_output import PERSON
from tests.support.checkpoints import VOCABULARY_SIZE


@pytest.fixture(scope="module")
def drafting(tiny):
    with StaticLLMPipeline(tiny("llama").ir, "CPU") as llm:
        yield llm


@pytest.fixture(scope="module")
def plain(tiny):
    with StaticLLMPipeline(tiny("llama").ir, "CPU", speculate=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def real(smollm):
    with StaticLLMPipeline(smollm.ir, "CPU") as llm:
        yield llm


@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.9, "seed": 3, "frequency_penalty": 0.5}], ids=["greedy", "sampled"]
)
def test_forced_tokens_save_steps_and_change_nothing(drafting, plain, options):
    fast, slow = (llm.generate(CHAT, json_schema=PERSON, **options) for llm in (drafting, plain))
    assert fast.finish_reason == "stop"
    jsonschema.validate(json.loads(fast.text), PERSON)
    assert fast.token_ids == slow.token_ids
    assert fast.steps < 0.7 * slow.steps


def test_json_that_the_limit_cuts_is_not_called_finished(drafting):
    whole = drafting.generate(CHAT, json_schema=PERSON).token_ids
    for limit, reason in [(3, "length"), (len(whole) - 1, "length"), (len(whole), "stop")]:
        reply = drafting.generate(CHAT, json_schema=PERSON, max_new_tokens=limit)
        assert (reply.token_ids, reply.finish_reason) == (whole[:limit], reason)


def test_a_seed_gives_the_same_reply_in_another_process(tiny, drafting):
    options = {"temperature": 1, "seed": 1, "max_new_tokens": 20, "ignore_eos": True}
    program = (
        "import sys, pipeline; llm = pipeline.StaticLLMPipeline(sys.argv[1], 'CPU');"
        f"print(llm.generate('Hello', **{options}).token_ids)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tiny("llama").ir])
    assert json.loads(printed) == drafting.generate("Hello", **options).token_ids


def test_a_stream_refuses_a_bad_schema_before_it_is_read(drafting):
    with pytest.raises(InvalidInput, match="contains"):
        drafting.stream(CHAT, json_schema={"contains": {}})


@pytest.mark.slow
def test_a_grammar_that_ends_inside_a_draft_stops_cleanly(real, monkeypatch):
    checked, run = [], CallOutExecutor.run

    def spy(executor, call):
        if (part := call.parts[0]).num_logits:
            checked.append(list(part.token_ids[-part.num_logits :]))  # a token and its drafts
        run(executor, call)

    monkeypatch.setattr(CallOutExecutor, "run", spy)
    overshot = False
    for numbers in ([4, 7], [4, 7, 1], [4, 7, 1, 9]):
        prompt = f"{numbers} is the list\n" * 4
        reply = real.generate(prompt, json_schema={"type": "array", "items": {"type": "integer"}})
        assert (reply.text, reply.finish_reason) == (str(numbers), "stop")
        overshot |= reply.token_ids[-1] in checked[-1][1:-1]

        going_on = real.encode(prompt) + reply.token_ids
        warm = real.generate(going_on, max_new_tokens=4)
        real.reset()
        assert warm.token_ids == real.generate(going_on, max_new_tokens=4).token_ids
    assert overshot


def test_a_streamed_call_equals_the_unstreamed_one_and_its_result_goes_back(real):
    options = {"tools": TOOLS, "tool_choice": {"name": "get_weather"}}
    reply = real.generate(CHAT, **options)
    (call,) = reply.tool_calls
    assert (call.name, reply.text, reply.finish_reason) == ("get_weather", "", "stop")
    jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
    deltas = [delta for piece in real.stream(CHAT, **options) for delta in piece.tool_calls]
    assert "".join(delta.arguments for delta in deltas) == call.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    answer = real.generate([*CHAT, reply.message, result], tools=TOOLS, max_new_tokens=1)
    # The call's closing tokens are forced, and so have not been through the model.
    assert answer.cached_tokens >= reply.prompt_tokens + len(reply.token_ids) - 4


def test_a_token_that_the_model_has_no_row_for(tiny, tmp_path):
    """As in Gemma 3's text models."""
    folder = shutil.copytree(tiny("llama").ir, tmp_path / "model")
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    file.add_tokens([f"<unused{n}>" for n in range(VOCABULARY_SIZE - file.get_vocab_size())])
    file.add_tokens(["<image>"])
    file.save(str(folder / "tokenizer.json"))
    llm = StaticLLMPipeline(folder, "CPU")
    chat = [{"role": "user", "content": "What is <image>?"}]
    options = {"temperature": 1, "presence_penalty": 1, "logprobs": 2, "json_schema": {"const": 1}}
    assert llm.generate(chat, **options).text == "1"
    with pytest.raises(InvalidInput, match="'<image>'"):
        llm.generate("What is <image>?")
    with pytest.raises(InvalidInput, match="0 to 511"):
        llm.generate([VOCABULARY_SIZE])
