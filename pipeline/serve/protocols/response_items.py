"""The items of OpenAI's Responses API: as chat messages, and kept for a later request."""

import json
from dataclasses import dataclass
from typing import Any

from pipeline.serve.failures import Failure
from pipeline.serve.protocols.bodies import Object
from pipeline.serve.protocols.common import invalid

MAX_RESPONSES = 1000
MAX_CHARACTERS = 32_000_000  # of their JSON, each with its whole conversation
KEY_LENGTH = 32  # an item's id has its response's key, and then its own index


@dataclass
class Stored:
    response: Object
    items: list[Object]  # the conversation, to the end of this response
    characters: int
    is_continued: bool = False


class ResponseStore:
    """In memory only. It evicts continued responses first, and then the least recently used."""

    def __init__(self) -> None:
        self._stored: dict[str, Stored] = {}
        self._characters = 0

    def keep(self, response: Object, earlier: Stored | None, given: list[Object]) -> None:
        items = [*(earlier.items if earlier else ()), *given, *response["output"]]
        characters = len(json.dumps([response, items]))
        if earlier:
            earlier.is_continued = True
        self._stored[response["id"]] = Stored(response, items, characters)
        self._characters += characters
        while len(self._stored) > 1 and (
            len(self._stored) > MAX_RESPONSES or self._characters > MAX_CHARACTERS
        ):
            self.remove(max(self._stored, key=lambda key: self._stored[key].is_continued))

    def get(self, response_id: str, param: str | None = None) -> Stored:
        if response_id not in self._stored:
            raise Failure(
                400 if param else 404,
                f"The response {response_id!r:.80} is not kept. Only recent ones are, until the "
                "server stops. Send the whole conversation as input.",
                "previous_response_not_found",
                param,
            )
        self._stored[response_id] = self._stored.pop(response_id)
        return self._stored[response_id]

    def remove(self, response_id: str) -> None:
        self._characters -= self.get(response_id).characters
        del self._stored[response_id]

    def resolved(self, item: Object) -> Object:
        """The item itself, or the one that it refers to."""
        if item.get("type", "message" if "role" in item else "item_reference") != "item_reference":
            return item
        wanted = str(item.get("id"))
        response = self.get(f"resp_{wanted.partition('_')[2][:KEY_LENGTH]}", "input").response
        for each in response["output"]:
            if each["id"] == wanted:
                return each
        raise invalid("input", "refers to an item that its response does not have")


def as_messages(items: list[Object]) -> list[Object]:
    """A reply's reasoning, text and calls are separate items, and become one message."""
    messages: list[Object] = []

    def reply(*absent: str) -> Object:
        """The last message, if it is the assistant's and lacks these fields, or else a new one."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & set(absent):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                # Text after a call must not come between the call and its result.
                message = reply() if messages and "tool_calls" in messages[-1] else reply("content")
                message.setdefault("content", []).extend(_as_parts(content))
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": _as_parts(content)})
            case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
                function = {"name": name, "arguments": item.get("arguments")}
                reply().setdefault("tool_calls", []).append({"id": call_id, "function": function})
            case {"type": "function_call_output", "output": output}:
                result = {"tool_call_id": item.get("call_id"), "content": _as_parts(output)}
                messages.append({"role": "tool"} | result)
            case {"type": "reasoning"}:
                if thought := _thought(item.get("content") or item.get("summary")):
                    message = reply("content", "tool_calls", "reasoning_content")
                    message["reasoning_content"] = thought
            case _:
                raise invalid(
                    "input",
                    f"has an item of the type {item.get('type')!r:.40} that is incomplete or not "
                    "supported. Give messages, function calls, their outputs and reasoning",
                )
    return messages


def _as_parts(content: Any) -> list[Any]:
    def renamed(part: Any) -> Any:
        is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        return {"type": "text", "text": part.get("text")} if is_text else part

    return (
        list(map(renamed, content))
        if isinstance(content, list)
        else [{"type": "text", "text": content}]
    )


def _thought(parts: Any) -> str:
    listed = parts if isinstance(parts, list) else []
    return "\n".join(str(part.get("text", "")) for part in listed if isinstance(part, dict))
