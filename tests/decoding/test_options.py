import numpy as np
import pytest

from pipeline.decoding.options import Options
from pipeline.errors import InvalidInput


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temprature", 1),
        ("max_new_tokens", -1),
        ("max_new_tokens", True),
        ("max_new_tokens", 2.5),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", "1"),
        ("top_k", -1),
        ("top_p", 1.01),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {"5": 1}),
        ("logit_bias", {5: float("nan")}),
        ("logit_bias", [5]),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", ["a", 1]),
        ("stop", ["a"] * 65),
        ("stop", "a" * 1025),
        ("ignore_eos", 1),
        ("logprobs", 21),
        ("tools", "search"),
        ("tool_choice", "any"),
        ("tool_choice", "required"),
        ("json_schema", "{}"),
        ("template_args", []),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InvalidInput, match=name):
        Options(**{name: value})


def test_a_stop_string_may_not_cut_json_short():
    with pytest.raises(InvalidInput, match="json_schema"):
        Options(stop="}", json_schema={})


def test_convenient_spellings_mean_the_same():
    given = Options(stop="end", top_k=np.int64(3), presence_penalty=None, tools=[])
    assert given == Options(stop=("end",), top_k=3)


SAMPLES = {"do_sample": True, "temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(
    ("given", "config", "expected"),
    [
        ({}, {}, {"temperature": 0}),
        ({"seed": 1}, {"temperature": 0.6}, {"temperature": 0, "seed": 1}),
        ({}, {"repetition_penalty": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
        ({}, {"do_sample": True, "max_length": 20, "max_new_tokens": 5}, {"temperature": 1}),
        ({}, SAMPLES, {"temperature": 0.6, "top_k": 20}),
        ({"temperature": 0, "top_k": 0}, SAMPLES, {"temperature": 0, "top_k": 0}),
        ({"top_p": 0.5}, {"temperature": 0.6}, {"temperature": 0.6, "top_p": 0.5}),
    ],
)
def test_unset_options_come_from_the_model(given, config, expected):
    assert Options(**given).with_defaults(config) == Options(**expected)


def test_a_bad_default_names_its_file():
    with pytest.raises(InvalidInput, match=r"generation_config\.json, top_p"):
        Options().with_defaults({"do_sample": True, "top_p": 7})
