"""The real server and engine, with tokens from a script in place of a random model's."""

import re

import numpy as np

from pipeline.cli import run_command
from pipeline.decoding.request import Requests
from pipeline.serve.__main__ import main

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def script_for(prompt):
    if results := re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt):
        return f"<think>So.</think>It is {results[-1]}.<|im_end|>"
    return f"<think>I must look.</think>{CALL}<|im_end|>"


def scripted(requests, prompt, options, prepare=Requests.prepare):
    request, tokenizer = prepare(requests, prompt, options), requests._tokenizer
    script = iter(tokenizer.encode(script_for(tokenizer.decode(request.prompt_ids, True))))
    request.sampler.forced = list
    request.sampler._choose = lambda logits, best: next(script, int(np.argmax(logits)))
    return request


if __name__ == "__main__":
    Requests.prepare = scripted
    run_command(main)
