"""Makes up conversations. The model finishes each request from its first words, and answers it."""

import tomllib
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from pipeline.api.llm import StaticLLMPipeline
from pipeline.decoding.options import Keywords
from pipeline.device.kv_cache import shared_length
from pipeline.reply import Message, Reply

OPENINGS = tomllib.loads(Path(__file__).with_name("openings.toml").read_text("utf-8"))
_SHARES = {"chat": 64, "code": 20, "editing": 6, "document": 10}
_SYSTEM_CHANCE, _FOLLOW_UP_CHANCE, _GREEDY_CHANCE = 0.15, 0.15, 0.5
_THINKING_CHANCE = 0.3  # low, since thinking fills the whole of so short a reply
_REQUEST_TOKENS, _REPLY_TOKENS = 24, 192
_SHORTEST_WORD = 5  # letters
_SHORTEST_TEXT = 64  # tokens, to edit or to ask about


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    options: Keywords


Conversation = Generator[Job, Reply]


class Conversations:
    def __init__(self, llm: StaticLLMPipeline, seed: str) -> None:
        self._llm, self._random = llm, Random(seed)
        self._tokenizer = llm._tokenizer
        spellings = (token.decode(errors="replace") for token in self._tokenizer.token_bytes)
        words = [text[1:] for text in spellings if text[:1] == " " and text[1:].isalpha()]
        self._words = [word for word in words if len(word) >= _SHORTEST_WORD] or ["this"]
        self._answers: deque[str] = deque(maxlen=64)

    def new(self) -> Conversation:
        random, messages = self._random, list[Message]()
        (kind,) = random.choices(list(_SHARES), list(_SHARES.values()))
        if random.random() < _SYSTEM_CHANCE:
            messages.append({"role": "system", "content": self._opening("system")})
        text, thinks = "", random.random() < _THINKING_CHANCE
        if kind in ("editing", "document") and self._answers:
            text = random.choice(self._answers) + "\n\n"
        while True:
            request = self._opening(kind)
            if not request.endswith((".", "?")):
                options: Keywords = {"temperature": 1.0, "top_p": 0.97, "stop": "\n"}
                prompt = self._unfinished(messages, text + request)
                request += (yield self._job(prompt, options, _REQUEST_TOKENS)).text
            messages.append({"role": "user", "content": text + request})
            options = {"temperature": 0 if random.random() < _GREEDY_CHANCE else 0.7, "top_p": 0.95}
            answer = yield self._job(encode(self._llm, messages, thinks), options, _REPLY_TOKENS)
            if len(answer.token_ids) >= _SHORTEST_TEXT:
                self._answers.append(answer.text)
            if random.random() >= _FOLLOW_UP_CHANCE:
                return
            messages.append({"role": "assistant", "content": answer.text})
            kind, text = "follow_up", ""

    def _opening(self, kind: str) -> str:
        choice = self._random.choice
        fillers = {"word": choice(self._words), "language": choice(OPENINGS["language"])}
        return choice(OPENINGS[kind]).format(**fillers).strip()

    def _job(self, prompt: list[int], options: Keywords, most: int) -> Job:
        options |= {"max_new_tokens": most, "seed": self._random.getrandbits(63)}
        return Job(prompt, options)

    def _unfinished(self, messages: list[Message], text: str) -> list[int]:
        """The chat up to the end of ``text``, before the template closes that turn."""
        first, second = (
            _encode_whole(self._llm, [*messages, {"role": "user", "content": f"{text} {ending}"}])
            for ending in ("a", "the")
        )
        return first[: max(shared_length(first, second), 1)][-self._llm.max_context // 2 :]


def encode(llm: StaticLLMPipeline, messages: list[Message], thinks: bool = False) -> list[int]:
    """A chat's token ids, cut from the left to leave half of the context for a reply."""
    return _encode_whole(llm, messages, thinks)[-llm.max_context // 2 :]


def _encode_whole(
    llm: StaticLLMPipeline, messages: list[Message], thinks: bool = False
) -> list[int]:
    if llm.has_chat_template:
        return llm.encode(messages, template_args={"enable_thinking": thinks})
    return llm.encode("".join(f"{message['content']}\n" for message in messages))
