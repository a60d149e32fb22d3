"""Times a pipeline's replies with and without its drafts."""

import time
from dataclasses import dataclass

from pipeline.api.llm import StaticLLMPipeline
from pipeline.reply import Reply
from pipeline.tuning.conversations import OPENINGS, encode

_TOKENS = 64


@dataclass(frozen=True)
class Trial:
    tokens_per_step: float
    speed_up: float  # over no drafts


def try_head(llm: StaticLLMPipeline, seconds: float) -> Trial:
    """Answers requests with and without drafts in turn, for ``seconds`` but at least once."""
    llm.prepare()
    with llm._driver.between_steps() as engine:
        sources = engine.sources
    drafted: list[Reply] = []
    plain: list[Reply] = []
    end = time.monotonic() + seconds
    for number, request in enumerate([OPENINGS["trial"][-1], *OPENINGS["trial"]]):
        prompt = encode(llm, [{"role": "user", "content": request}])
        for replies, draft_sources in ((drafted, sources), (plain, None)):
            engine.sources = draft_sources
            reply = llm.generate(prompt, temperature=0, max_new_tokens=_TOKENS, ignore_eos=True)
            if number:  # the first request is a warm-up, which compiles what the others use
                replies.append(reply)
            llm.reset()
        if number and time.monotonic() > end:
            break
    tokens = sum(len(reply.token_ids) - 1 for reply in drafted)
    steps = sum(reply.steps for reply in drafted)
    return Trial(tokens / steps, _seconds(plain) / _seconds(drafted))


def _seconds(replies: list[Reply]) -> float:
    return sum((len(reply.token_ids) - 1) / reply.tokens_per_second for reply in replies)
