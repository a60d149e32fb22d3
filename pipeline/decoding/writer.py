"""Turns the tokens of a reply into its text, reasoning, tool calls and log-probabilities."""

from collections.abc import Collection, Sequence

from pipeline.decoding.logprobs import measure_for
from pipeline.decoding.options import Options
from pipeline.decoding.scores import Floats
from pipeline.reply import Piece, TokenLogprobs, ToolCall, ToolCallDelta
from pipeline.text.constraints import Constraints
from pipeline.text.sets import without_repeats
from pipeline.text.stops import StopFilter
from pipeline.text.stream import TextStream
from pipeline.text.thinking import Thinking
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tool_calls import CallSplitter


class Writer:
    """Takes out thinking, then calls, then looks for stop strings in the text that is left."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        options: Options,
        *,
        end_ids: Collection[int],
        marker_ids: frozenset[int],
        thinking: Thinking,
        constraints: Constraints,
    ) -> None:
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._stream = TextStream(tokenizer, prompt_ids, keep=marker_ids)
        self._thinking = constraints.markup.splitter(thinking)
        self._constraints, tools, schema = constraints, constraints.tools, constraints.answer
        self._calls = CallSplitter(tools, schema is not None) if tools else None
        # An answer that has sets is given out whole, once their repeats have been dropped.
        self._with_sets = schema if schema and schema.has_sets else None
        self._held: list[str] = []
        self._stops = StopFilter(options.stop)
        self._measure = (
            None if options.logprobs is None else measure_for(tokenizer, options.logprobs)
        )
        self._pieces: list[Piece] = []
        self.tool_calls: tuple[ToolCall, ...] = ()

    @property
    def stopped(self) -> bool:
        return self._stops.stopped or bool(self._calls and self._calls.stopped)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self._pieces)

    @property
    def reasoning_tokens(self) -> int:
        """Those up to the last that added to the reasoning."""
        last = max((at for at, piece in enumerate(self._pieces) if piece.reasoning), default=-1)
        return sum(len(piece.token_ids) for piece in self._pieces[: last + 1])

    @property
    def logprobs(self) -> tuple[TokenLogprobs, ...]:
        return tuple(entry for piece in self._pieces for entry in piece.logprobs)

    def push(self, token_id: int, logits: Floats | None) -> Piece:
        """``logits`` are needed only for log-probabilities."""
        decoded = "" if token_id in self._end_ids else self._stream.push(token_id)
        reasoning, answer = self._thinking.push(decoded)
        text, deltas = self._answer(answer)
        if self._with_sets:
            self._held.append(text)
            text = ""
        logprobs: tuple[TokenLogprobs, ...] = ()
        if self._measure and logits is not None:
            logprobs = (self._measure(token_id, logits),)
        self._pieces.append(Piece(text, reasoning, deltas, (token_id,), logprobs))
        return self._pieces[-1]

    def finish(self) -> Piece:
        """Whatever was held back in case it became a character, a marker or a stop string."""
        if self._stops.stopped:
            return Piece()
        reasoning, answer = self._thinking.push(self._stream.finish())
        held_reasoning, held_answer = self._thinking.finish()
        text, deltas = self._answer(answer + held_answer)
        if self._calls and not self._stops.stopped:
            text += self._stops.push(self._calls.finish())
        text += self._stops.finish()
        if self._with_sets:
            text = without_repeats("".join(self._held) + text, self._with_sets)
        self._pieces.append(Piece(text, reasoning + held_reasoning, deltas))
        return self._pieces[-1]

    def _answer(self, text: str) -> tuple[str, tuple[ToolCallDelta, ...]]:
        if self._calls is None:
            return self._stops.push(text), ()
        text, calls = self._calls.push(text)
        calls = list(map(self._constraints.finished_call, calls))
        deltas = tuple(
            ToolCallDelta(index, call.arguments, call.id, call.name)
            for index, call in enumerate(calls, len(self.tool_calls))
        )
        self.tool_calls += tuple(calls)
        return self._stops.push(text), deltas
