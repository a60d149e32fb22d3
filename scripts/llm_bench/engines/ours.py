"""This project, through its public API."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import openvino as ov

from llm_bench.timing import SAMPLED, Clock, Request, Step
from pipeline import StaticLLMPipeline

_seconds: dict[str, float] = defaultdict(float)


def _watch(owner: type, name: str, total: str) -> None:
    method: Callable[..., Any] = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = method(*args, **kwargs)
        _seconds[total] += time.perf_counter() - began
        return result

    setattr(owner, name, timed)


for _call in ("infer", "start_async", "wait"):
    _watch(ov.InferRequest, _call, "infer")
for _call in ("import_model", "compile_model"):
    _watch(ov.Core, _call, _call)


class Engine:
    def __init__(self, **options: Any) -> None:
        self._llm = StaticLLMPipeline(**options)
        _seconds.clear()  # the tokenizer is compiled on every start

    def has_compiled(self) -> bool:
        return _seconds["compile_model"] > 0

    def generate(self, request: Request) -> list[Step]:
        if request.continues:
            self._llm.prepare()  # as the chat does while the user types
            return self.reply(request)
        steps = self._first_turn(request)
        # Only part of a compile's time can be seen from here, so it cannot be subtracted.
        return self._first_turn(request) if steps[0]["compiled"] else steps

    def reply(self, request: Request) -> list[Step]:
        sampling = {"temperature": 0} if request.seed is None else SAMPLED | {"seed": request.seed}
        clock, before = Clock(), dict(_seconds)
        for piece in self._llm.stream(
            request.prompt,
            max_new_tokens=request.new_tokens,
            ignore_eos=request.ignore_eos,
            **sampling,
        ):
            if _seconds == before:  # no model has run since the last piece: an accepted draft
                clock.steps[-1]["token_ids"] += piece.token_ids
                continue
            step = clock.tick(list(piece.token_ids))
            infer, load, build = (
                _seconds[name] - before.get(name, 0)
                for name in ("infer", "import_model", "compile_model")
            )
            step["model_seconds"], step["load_seconds"] = infer, load + build
            step["compiled"] = build > 0
            before = dict(_seconds)
        return clock.steps

    def _first_turn(self, request: Request) -> list[Step]:
        self._llm.reset()
        self._llm.prepare(request.prompt)
        return self.reply(request)
