"""Checks a prompt and its options, and sets up all that its reply needs but the model."""

import reprlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from pipeline.decoding.logprobs import Measure, measure_for
from pipeline.decoding.options import Options
from pipeline.decoding.sampling import Sampler
from pipeline.decoding.writer import Writer
from pipeline.errors import InvalidInput
from pipeline.reply import Message
from pipeline.sources import ModelFiles
from pipeline.text.constraints import Constraints
from pipeline.text.grammar import Grammar, GrammarCompiler
from pipeline.text.messages import normalise
from pipeline.text.prompt import PromptBuilder
from pipeline.text.template import ChatTemplate, TemplateArgs, Tools
from pipeline.text.thinking import Markup, Thinking
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tool_formats import GENERIC, formats_in
from pipeline.text.tools import Tool, ToolUse, checked_tools

Prompt = str | Sequence[Message] | Sequence[int]

_PROMPT_END = 16  # tokens: enough for a thinking marker and the white space after it


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    options: Options
    sampler: Sampler
    writer: Writer
    end_ids: frozenset[int]  # those that end a turn
    measure_prompt: Measure | None


class Requests:
    """Makes the requests of one model. Any thread may use it."""

    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        self._generation_config = files.generation_config
        self._tokenizer = tokenizer
        template = ChatTemplate(files, tokenizer)
        self._builder = PromptBuilder(template)
        self.has_chat_template = template.exists
        added, source = tokenizer.added_tokens, template.source_for(None)
        self._source, self._markup = source, Markup.of(source)
        self.thinks = self._markup.close in added or self._markup.open in source
        spelled = [self._markup.open, self._markup.close, self._markup.gap, self._markup.answer]
        for form in (GENERIC, *formats_in(template.source_for([{}]))):
            spelled += [form.opener, form.closer, form.call.after_name]
        markers = " ".join(spelled)
        self._marker_ids = frozenset(id_ for text, id_ in added.items() if text in markers)
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    def encode(
        self, prompt: Prompt, tools: Tools = None, template_args: TemplateArgs = None
    ) -> list[int]:
        return self._encode(prompt, [] if tools is None else checked_tools(tools), template_args)

    def ids_of(self, prompt: Prompt, options: Options) -> list[int]:
        return self._encode(
            prompt, _offered(options), options.template_args, options.continue_final_message
        )

    def prepare(self, prompt: Prompt, options: Options) -> Request:
        tokenizer, chat = self._tokenizer, _is_chat(prompt)
        ids, offered = self.ids_of(prompt, options), _offered(options)
        tools = None
        if offered:
            form = self._builder.tool_format
            tools = ToolUse.of(offered, form, options.tool_choice, options.parallel_tool_calls)
        thinking = Thinking.OVER
        if options.continue_final_message:
            thinking = Thinking.within(
                normalise(prompt[-1:], self._source)[0]["content"], self._markup
            )
        elif chat:
            thinking = Thinking.after(b"".join(map(tokenizer.spell, ids[-_PROMPT_END:])))
        grammar, constraints = None, Constraints.of(options.json_schema, tools, self._markup)
        if constraints:
            grammar, constraints = self._compiled(constraints, thinking)
        sampler = Sampler(
            options, self._generation_config, ids, tokenizer.size, tokenizer.end_ids, grammar
        )
        writer = Writer(
            tokenizer,
            ids,
            options,
            end_ids=sampler.end_ids,
            marker_ids=self._marker_ids if chat or grammar else frozenset(),
            thinking=thinking,
            constraints=constraints,
        )
        alternatives = options.prompt_logprobs
        measure = None if alternatives is None else measure_for(tokenizer, alternatives)
        return Request(ids, options, sampler, writer, tokenizer.end_ids, measure)

    def _encode(
        self, prompt: Any, tools: list[Tool], template_args: TemplateArgs, continues: bool = False
    ) -> list[int]:
        if _is_chat(prompt):
            ids = self._builder.encode(prompt, tools, template_args, continues)
        elif tools or template_args or continues:
            raise InvalidInput(
                "tools, template_args and continue_final_message need a list of messages."
            )
        elif isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt)
        else:
            ids = self.checked_ids(prompt)
        self._tokenizer.check_known(ids)
        if not ids:
            raise InvalidInput("The prompt is empty. Give some text, messages or token ids.")
        return ids

    def checked_ids(self, prompt: Any) -> list[int]:
        ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(ids, list | tuple | range):
            raise InvalidInput(
                "The prompt must be a string, a list of messages or a list of token ids, "
                f"not a {type(prompt).__name__}."
            )
        size = self._tokenizer.size
        for token in ids:
            whole = type(token) is int or (isinstance(token, Integral) and type(token) is not bool)
            if not whole or not 0 <= token < size:
                raise InvalidInput(
                    f"The prompt holds {reprlib.repr(token)}, which is not a token id. "
                    f"This model's ids are whole numbers from 0 to {size - 1}."
                )
        return list(map(int, ids))

    def _compiled(
        self, constraints: Constraints, thinking: Thinking
    ) -> tuple[Grammar, Constraints]:
        if thinking is Thinking.POSSIBLE and not self.thinks:
            thinking = Thinking.OVER
        with self._compiler_lock:
            self._compiler = self._compiler or GrammarCompiler(self._tokenizer, self._marker_ids)
        return constraints.compile(self._compiler, thinking)


def _offered(options: Options) -> list[Tool]:
    """No tools for the choice "none", since a model that is shown any may still call one."""
    return [] if options.tool_choice == "none" else options.tools or []


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
