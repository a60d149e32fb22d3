"""The messages of a chat, and which of them to give up when they outgrow the context."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from pipeline.errors import ContextOverflow, InvalidInput
from pipeline.reply import Message

_SYSTEM_ROLES = ("system", "developer")
_FILE = re.compile(r"File (.{1,1000}):\n\n")


@dataclass(frozen=True)
class Conversation:
    """Immutable, so that a step that fails leaves the chat as it was.

    A file is a user message of its own until the prompt is made, where it joins the next one.
    """

    system: tuple[Message, ...] = ()
    history: tuple[Message, ...] = ()

    @classmethod
    def from_messages(cls, messages: object) -> Conversation:
        if not isinstance(messages, list) or not all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str)
            for message in messages
        ):
            raise InvalidInput("The file holds no chat in plain text. Load one that /save wrote.")
        start = 0
        while start < len(messages) and messages[start]["role"] in _SYSTEM_ROLES:
            start += 1
        return cls(tuple(messages[:start]), tuple(messages[start:]))

    @property
    def messages(self) -> list[Message]:
        return [*self.system, *self.history]

    @property
    def turn_starts(self) -> list[int]:
        """A turn is what the user gave in one go, with everything that answers it."""
        roles = [None, *(message["role"] for message in self.history)]
        return [at for at, (last, role) in enumerate(pairwise(roles)) if role == "user" != last]

    @property
    def awaits_reply(self) -> bool:
        return bool(self.history) and self.history[-1]["role"] == "user"

    @property
    def file_names(self) -> list[str]:
        texts = (message["content"] for message in self.history if message["role"] == "user")
        return [found[1] for text in texts if (found := _FILE.match(text))]

    def undone(self) -> Conversation:
        """Without the last question and its answer. Files that were read before it stay."""
        history = list(self.history)
        while history and history.pop()["role"] != "user":
            pass
        return replace(self, history=tuple(history))

    def with_texts(self, *texts: str) -> Conversation:
        return self.with_messages(*({"role": "user", "content": text} for text in texts))

    def with_messages(self, *messages: Message) -> Conversation:
        return replace(self, history=self.history + messages)

    def as_chat(self) -> list[Message]:
        """With consecutive user messages joined, as many templates insist on alternating roles."""
        joined: list[Message] = []
        for message in self.messages:
            if joined and joined[-1]["role"] == message["role"] == "user":
                joined[-1] = message | {
                    "content": f"{joined[-1]['content']}\n\n{message['content']}"
                }
            else:
                joined.append(message)
        return joined

    def as_text(self) -> str:
        """For a base model: each reply runs on from its prompt, and each prompt starts a line."""
        return "".join(
            ("\n" if index and message["role"] != "assistant" else "") + message["content"]
            for index, message in enumerate(self.messages)
        )

    def fitted(
        self, count_tokens: Callable[[Conversation], int], max_context: int, reply_room: int
    ) -> Conversation:
        """Without the oldest turns, if the context has no room for a reply.

        Dropping a turn invalidates the cache. To do that seldom, it frees half of the room at once.
        """
        limit = max_context - reply_room
        if count_tokens(self) <= limit:
            return self
        starts = self.turn_starts or [0]

        def starting_at(start: int) -> Conversation:
            return replace(self, history=self.history[start:])

        least = count_tokens(starting_at(starts[-1]))
        if least > max_context:
            raise ContextOverflow(least, max_context)
        target = max(least, (least + limit) // 2)
        first = bisect_left(starts, True, key=lambda at: count_tokens(starting_at(at)) <= target)
        return starting_at(starts[first])
