"""What a chat does with the pipeline: ask, retry, read, save, load and change its settings."""

import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import kvcopy
from pipeline import StaticLLMPipeline
from pipeline.chat.arguments import NUMBERS, changed_options
from pipeline.chat.conversation import Conversation
from pipeline.chat.display import Display
from pipeline.errors import Cancelled, InvalidInput, PipelineError
from pipeline.reply import Message, Piece, Reply

_REPLY_ROOM = 512  # tokens kept free for a reply of unknown length
_SHOWN_ON_LOAD = 600  # characters at the end of a message
BASE_MODEL_REPLY = 256  # a base model seldom stops by itself


class Session:
    def __init__(
        self, llm: StaticLLMPipeline, display: Display, options: dict[str, Any], system: str | None
    ) -> None:
        self._display = display
        self._given_options = options
        self._chat = Conversation(_as_system(system))
        self._last_asked: Conversation | None = None
        self._retries = 0
        self.cancel = threading.Event()
        self.use(llm)

    def use(self, llm: StaticLLMPipeline) -> None:
        """The chat goes on with this model."""
        self._llm = llm
        self._last_reply: Reply | None = None
        self._display.note(
            f"{llm.name} on {llm.device}, with a context of {llm.max_context:,} tokens."
        )
        if not llm.has_chat_template:
            self._display.note(
                "This model has no chat template, so it continues your text instead of answering "
                f"it, for up to {self._options['max_new_tokens']:,} tokens (--max-new-tokens)."
            )
        self._check(self._given_options, self._chat.system)
        self._note_missing_switch()

    def set(self, setting: str) -> None:
        """Applies ``setting``, unless it is empty, and lists the options that are set."""
        options = changed_options(self._given_options, setting) if setting else self._given_options
        self._check(options, self._chat.system)
        self._given_options = options
        if "think" in setting:
            self._note_missing_switch()
        shown = {name: options.get(name) for name in (*NUMBERS, "stop")}
        if switch := options.get("template_args"):
            shown["think"] = "on" if switch["enable_thinking"] else "off"
        listed = ", ".join(f"{name} {value}" for name, value in shown.items() if value is not None)
        self._display.note(f"Set: {listed}." if listed else "Every setting has its default.")

    def set_system(self, text: str) -> None:
        """Sets the system prompt. An empty ``text`` shows it, and "default" removes it."""
        if not text:
            prompts = [message["content"] for message in self._chat.system]
            self._display.note("\n\n".join(prompts) or "There is no system prompt of yours.")
            return
        system = _as_system(None if text == "default" else text)
        self._check(self._given_options, system)
        self._chat = replace(self._chat, system=system)
        self._last_asked = self._last_asked and replace(self._last_asked, system=system)
        self._display.note("The system prompt is set." if system else "The system prompt is gone.")

    def undo(self) -> None:
        if self._is_unanswered:  # the question never joined the chat
            what, chat = "message", self._chat
        elif self._chat.history:
            what = "file" if self._chat.awaits_reply else "message and its reply"
            chat = self._chat.undone()
        else:
            raise InvalidInput("There is nothing to undo.")
        self._go_on_from(chat)
        self._display.note(f"Took back the last {what}.")

    def ask(self, *texts: str) -> None:
        self._answer(self._chat.with_texts(*texts), retries=0)

    def retry(self) -> None:
        if self._last_asked is None:
            raise InvalidInput("There is no reply to try again. Ask something first.")
        earlier = self._last_reply
        self._answer(self._last_asked, self._retries + 1)
        if earlier and self._last_reply and earlier.token_ids == self._last_reply.token_ids:
            self._display.note("That is the same reply. A higher --temperature would vary it.")

    def read(self, *documents: str) -> None:
        """Compute the documents' cache now, so that it can be saved before any question."""
        chat = self._fitted(self._chat.with_texts(*documents))
        self._prefill(chat)
        self._chat, self._last_asked = chat, None
        self._display.note(f"Read. The chat has {self._count(chat):,} tokens.")

    def clear(self) -> None:
        self._llm.reset()
        self._go_on_from(replace(self._chat, history=()))
        self._display.note("Cleared. The system prompt stays." if self._chat.system else "Cleared.")

    def save(self, path: Path) -> None:
        # The cache may hold text that never joined the chat, such as a cancelled /read.
        if self._chat.history:
            self._prefill(self._chat)
        else:
            self._llm.reset()
        self._llm.save(path, messages=self._chat.messages)
        self._display.note(f"Saved the chat to {path}.")

    def load(self, path: Path) -> None:
        restored = self._llm.restore(path)
        chat = Conversation.from_messages(restored.messages)
        if chat.history:
            chat = self._fitted(chat, leave_room=False)
        if not restored.cache_used:
            reason = (restored.reason or "it does not fit this pipeline").rstrip(".")
            self._display.note(
                f"The saved cache is not used: {reason}. Rebuilding it from the messages."
            )
            if chat.history:
                self._prefill(chat)
        self._go_on_from(chat)
        self._display.note(f"Loaded {_counted(len(chat.turn_starts), 'turn')} from {path}.")
        for message in chat.history[-2:]:
            text, names = message["content"], Conversation(history=(message,)).file_names
            text = text if len(text) <= _SHOWN_ON_LOAD else f"...{text[-_SHOWN_ON_LOAD:]}"
            start = ">>> " if message["role"] == "user" else ""
            self._display.note(f">>> /read {names[0]}" if names else start + text)

    def show_stats(self) -> None:
        llm, reply = self._llm, self._last_reply
        used = self._count(self._chat) if self._chat.history else 0
        lines = [
            f"Model:   {llm.name} on {llm.device}, KV copies: {kvcopy.backend()}",
            *([f"Drafts:  from {llm.draft}"] if llm.draft else []),
            f"Context: {used:,} of {llm.max_context:,} tokens, "
            + _counted(len(self._chat.turn_starts), "turn"),
        ]
        if reply:
            lines += [
                f"Prompt:  {reply.prompt_tokens:,} tokens, {reply.cached_tokens:,} cached, "
                f"first token after {reply.first_token_seconds:.2f} s",
                f"Reply:   {len(reply.token_ids):,} tokens, "
                f"{reply.tokens_per_second:.1f} tokens/s, {reply.tokens_per_step:.2f} per step",
            ]
        self._display.note("\n".join(lines))

    def prepare(self) -> None:
        """Load what the next turn will need. That turn reports any failure."""
        with suppress(PipelineError):
            self._llm.prepare(self._encode(self._chat))

    def close(self) -> None:
        self._llm.close()

    @property
    def _is_unanswered(self) -> bool:
        asked = self._last_asked
        return asked is not None and not any(asked.history[-1] is m for m in self._chat.history)

    @property
    def _options(self) -> dict[str, Any]:
        usual = {} if self._llm.has_chat_template else {"max_new_tokens": BASE_MODEL_REPLY}
        return usual | self._given_options

    def _check(self, options: dict[str, Any], system: tuple[Message, ...]) -> None:
        """Raises now if the model refuses these. A stream checks them without computing."""
        self._llm.stream(self._prompt(Conversation(system).with_texts(".")), **options).close()

    def _note_missing_switch(self) -> None:
        if "template_args" in self._given_options and not self._has_thinking_switch():
            self._display.note(
                "This model has no thinking switch: --think and --no-think do nothing."
            )

    def _go_on_from(self, chat: Conversation) -> None:
        self._chat, self._last_asked, self._last_reply = chat, None, None
        if chat.history and chat.history[-1]["role"] == "assistant":
            self._last_asked = replace(chat, history=chat.history[:-1])

    def _answer(self, chat: Conversation, retries: int) -> None:
        chat = self._fitted(chat)
        options = self._options
        is_prose = self._llm.has_chat_template and "json_schema" not in options
        if "seed" in options and retries:
            options["seed"] = (options["seed"] + retries) % 2**63
        self._last_asked, self._last_reply, self._retries = chat, None, retries
        pieces: list[Piece] = []
        try:
            with self._llm.stream(
                self._prompt(chat),
                on_progress=self._display.progress,
                cancel=self.cancel,
                **options,
            ) as stream:
                for piece in stream:
                    pieces.append(piece)
                    self._display.piece(piece, is_prose)
        except Cancelled:
            if text := "".join(piece.text for piece in pieces):
                self._chat = chat.with_messages({"role": "assistant", "content": text})
            raise
        finally:
            self._display.end()
        reply = self._last_reply = stream.reply
        assert reply is not None
        self._chat = chat.with_messages(reply.message)
        if documents := dict.fromkeys(passage.document for passage in reply.passages):
            self._display.note(f"Drew on: {', '.join(documents)}")
        if reply.finish_reason == "length":
            at_limit = len(reply.token_ids) == options.get("max_new_tokens")
            cause = "it reached --max-new-tokens" if at_limit else "the context is full"
            self._display.note(f"The reply was cut short: {cause}.")

    def _prefill(self, chat: Conversation) -> None:
        ids = self._encode(chat)[: self._llm.max_context]
        try:
            self._llm.generate(
                ids, max_new_tokens=0, on_progress=self._display.progress, cancel=self.cancel
            )
        finally:
            self._display.end()

    def _fitted(self, chat: Conversation, leave_room: bool = True) -> Conversation:
        context = self._llm.max_context
        room = min(self._options.get("max_new_tokens", _REPLY_ROOM), context // 4)
        fitted = chat.fitted(self._count, context, room if leave_room else 0)
        if dropped := len(chat.turn_starts) - len(fitted.turn_starts):
            kept = " and kept the system prompt" if chat.system else ""
            turns = _counted(dropped, "turn")
            self._display.note(f"The chat outgrew the context: dropped the oldest {turns}{kept}.")
            if lost := chat.file_names[: len(chat.file_names) - len(fitted.file_names)]:
                self._display.note(f"The model no longer sees {', '.join(lost)}. Use /read again.")
        return fitted

    def _prompt(self, chat: Conversation) -> list[Message] | str:
        """What the model reads next. A turn that has not been typed yet counts as empty."""
        if not chat.awaits_reply:
            chat = chat.with_texts("")
        return chat.as_chat() if self._llm.has_chat_template else chat.as_text()

    def _encode(self, chat: Conversation) -> list[int]:
        template_args = self._options.get("template_args")
        return self._llm.encode(self._prompt(chat), template_args=template_args)

    def _count(self, chat: Conversation) -> int:
        return len(self._encode(chat))

    def _has_thinking_switch(self) -> bool:
        prompt = self._prompt(Conversation().with_texts("Hello"))
        on, off = (
            self._llm.encode(prompt, template_args={"enable_thinking": flag})
            for flag in (True, False)
        )
        return on != off


def _as_system(text: str | None) -> tuple[Message, ...]:
    return () if text is None else ({"role": "system", "content": text},)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
