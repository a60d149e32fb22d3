"""Messages to token ids, through the model's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import Template
from jinja2.exceptions import SecurityError

from pipeline.errors import InvalidInput, ModelUnavailable, PipelineError, UnsupportedModel
from pipeline.reply import Message
from pipeline.sources.declarations import named_tokens, tokenizer_settings
from pipeline.sources.files import ModelFiles, read_settings
from pipeline.text.literals import Shield, well_formed
from pipeline.text.messages import QUOTED, checked_copy, map_strings, normalise
from pipeline.text.sandbox import compile_template
from pipeline.text.thinking import CLOSE, OPEN
from pipeline.text.tokenizer import Tokenizer, check_length

Tools = Sequence[Mapping[str, Any]] | None
TemplateArgs = Mapping[str, Any] | None

# Added tokens that structure a chat, although some tokenizers do not call them special.
_MARKER = re.compile(r"<[|｜].+[|｜]>|</?(think|tool_\w+)>")
_MARKER_IN_SOURCE = re.compile(r"<\|\w+\|>|</?(?:think|tool_\w+)>")
# Those among them that the model itself writes inside its turn.
_ASSISTANT_MARKER = re.compile(r"think|thought|tool.?call|python_tag|\[ARGS]|\[CALL_ID]", re.I)
# Such as .replace("/think", "")
_DELETION = re.compile(r"""replace\(\s*['"]([^'"]+)['"]\s*,\s*(?:''|"")""")
_OPENING_THOUGHT = re.compile(rf"\s*{OPEN}.*?{CLOSE}", re.DOTALL)
_MARK_OR_PART = re.compile("(?<![\ud800-\udbff])[\udc00-\udfff]+")  # a template may slice a text


class ChatTemplate:
    """Renders messages as transformers does. Any thread may use it."""

    def __init__(self, files: ModelFiles, tokenizer: Tokenizer) -> None:
        settings = tokenizer_settings(files.text_folder)
        self._model_name = files.name
        self._tokenizer = tokenizer
        self._named_tokens = named_tokens(settings)
        self._sources = _read_sources(files.text_folder, settings)
        self._compiled: dict[str, Template] = {}
        self.exists = bool(self._sources)

    def source_for(self, tools: Tools = None) -> str:
        """The Jinja source that a request with these tools uses; empty if the model has none."""
        if tools and "tool_use" in self._sources:
            return self._sources["tool_use"]
        return self._sources.get("default") or next(iter(self._sources.values()), "")

    def render(
        self, messages: Sequence[Message], tools: Tools = None, template_args: TemplateArgs = None
    ) -> str:
        return well_formed(self._render(self._variables(messages, tools, template_args)))

    def encode(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        template_args: TemplateArgs = None,
        end: str | None = None,
    ) -> list[int]:
        """The rendered chat's ids, up to ``end``. Only the template can open or close a turn."""
        # The mark breaks the control tokens that messages spell. It is lone surrogates, which
        # well-formed text cannot hold. A template may write them as escapes, which a user could
        # type, so they are random.
        mark = "".join(chr(0xDC00 + secrets.randbelow(0x400)) for _ in range(4))
        variables = self._variables(messages, tools, template_args)
        text = self._render(self._shielded(variables, mark), mark).replace(ascii(mark)[1:-1], mark)
        if end:
            text, _, rest = text.partition(end)
            text = text if rest.startswith(" ") else text.rstrip()  # as the template would trim it
        pieces = map(well_formed, _MARK_OR_PART.split(text))
        return self._tokenizer.encode_marked(mark[0].join(pieces), mark[0])

    def _variables(
        self, messages: Sequence[Message], tools: Tools, template_args: TemplateArgs
    ) -> dict[str, Any]:
        if not self.exists:
            raise InvalidInput(
                f"{self._model_name} has no chat template, so it can only continue text. "
                "Give the prompt as a string, or choose a model that was tuned for chat."
            )
        extra = {} if template_args is None else template_args
        if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
            raise InvalidInput("template_args must map the template's variable names to values.")
        if reserved := sorted(extra.keys() & {"messages", "tools", *self._named_tokens}):
            raise InvalidInput(f"template_args cannot set {', '.join(reserved)}.")
        normalised = normalise(messages, self.source_for(tools))
        return checked_copy({**extra, "messages": normalised, "tools": tools or None})

    def _render(self, variables: dict[str, Any], mark: str = "") -> str:
        source = self.source_for(variables["tools"])
        if source not in self._compiled:
            self._compiled[source] = compile_template(source)
        defaults = {"add_generation_prompt": True, "documents": None, **self._named_tokens}
        parts, size = [], 0
        try:
            for part in self._compiled[source].generate(defaults | variables):
                size += len(part.replace(mark, ""))
                check_length(size)
                parts.append(part)
        except PipelineError:
            raise
        except SecurityError as error:
            raise UnsupportedModel(
                f"The chat template of {self._model_name} does something unsafe: {error}"
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidInput(
                f"The model's chat template cannot render these messages and tools: {error}"
            ) from error
        return "".join(parts)

    def _shielded(self, variables: dict[str, Any], mark: str) -> dict[str, Any]:
        shield_all, shield_assistant = self._shields
        shielded = map_strings(variables, partial(shield_all, mark=mark))
        for message, copy in zip(variables["messages"], shielded["messages"], strict=True):
            if message["role"] == "assistant":
                content, quoted = message["content"], message.get(QUOTED, ())
                for part in set(quoted):
                    content = content.replace(part, shield_all(part, mark))
                copy.pop(QUOTED, None)
                content = shield_assistant(content, mark)
                if CLOSE in self.source_for(variables["tools"]):
                    # The template would take all before a later </think> for thinking, and drop it.
                    cut = thought.end() if (thought := _OPENING_THOUGHT.match(content)) else 0
                    content = content[:cut] + content[cut:].replace(CLOSE, f"<{mark}{CLOSE[1:]}")
                copy["content"] = content
        return shielded

    @cached_property
    def _shields(self) -> tuple[Shield, Shield]:
        """One for any text, and one for the assistant's, in which its own markers stay tokens.

        Both cover only the tokens that structure a chat. Other added tokens, such as runs of
        spaces and HTML tags, are ordinary vocabulary.
        """
        sources, added = "".join(self._sources.values()), self._tokenizer.added_tokens
        structural = [
            text
            for text, token_id in added.items()
            if token_id in self._tokenizer.control_ids
            or _MARKER.fullmatch(text)
            or (text[0] in "<[" and text in sources)
        ]
        structural += _MARKER_IN_SOURCE.findall(sources)  # it may look for these in a text
        not_the_assistants = [text for text in structural if not _ASSISTANT_MARKER.search(text)]
        deleted = _DELETION.findall(sources)
        return Shield(structural, deleted, added), Shield(not_the_assistants, deleted, added)


def _read_sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Templates by name. As in transformers, files of their own win over the settings."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        paths["default"] = default
    try:
        if paths:
            return {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
        declared = settings.get("chat_template")
        declared = declared or read_settings(folder / "chat_template.json").get("chat_template")
        if isinstance(declared, list):
            return {entry["name"]: entry["template"] for entry in declared}
        return {"default": declared} if isinstance(declared, str) else dict(declared or {})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelUnavailable(
            f"Cannot read the chat template in {folder} ({error}). Download the model again."
        ) from error
