"""The models that a request may name, and those of them that are in memory."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from pipeline import PipelineError, StaticLLMPipeline
from pipeline.api import DiskCache, StoredModel, plain_name
from pipeline.cli.tables import size
from pipeline.serve.failures import Failure

logger = logging.getLogger(__name__)

MAX_LOADED = 3
_SHARE_FOR_WEIGHTS = 0.75  # of the budget, if there are several models. The rest is for KV caches.
_SHARE_FOR_CACHES = 0.8  # of what the weights leave

Opener = Callable[[StoredModel | None], StaticLLMPipeline]  # None is the starting model


@dataclass(frozen=True)
class Card:
    """What clients are told of a model. One that is not loaded is taken for a chat model."""

    name: str
    size: int
    modified: float
    family: str
    max_context: int | None
    chats: bool = True
    thinks: bool = False


@dataclass(eq=False)
class Loaded:
    card: Card
    llm: StaticLLMPipeline
    users: int = 0


class Models:
    """A model stays until another needs its memory. Once it has started, for the event loop."""

    def __init__(self, open_model: Opener, cache: DiskCache, budget: int, given_name: str) -> None:
        self._open, self._cache, self._budget = open_model, cache, budget
        llm = open_model(None)
        self.device = llm.device
        self.starting = _as_loaded(Card(llm.name, 0, time.time(), "", None), llm)
        stored = cache.find_model(given_name)
        self._its_names = {*map(plain_name, (llm.name, stored.name if stored else llm.name))}
        self._loaded = {llm.name: Loaded(self.starting, llm)}  # least recently used first
        self._changing, self._released = asyncio.Lock(), asyncio.Event()
        self._leaving: list[Loaded] = []
        self._share_memory()

    @property
    def loaded(self) -> list[Card]:
        return [each.card for each in self._loaded.values()]

    async def cards(self) -> list[Card]:
        """The starting model's is the first."""
        stored = await asyncio.to_thread(self._cache.models)
        others = (m for m in stored if m.is_runnable and plain_name(m.name) not in self._its_names)
        return [self.starting, *map(self._card_of, others)]

    def card(self, name: str | None) -> Card:
        return self._card_of(self._find(name))

    @asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[Loaded]:
        stored = self._find(name)
        key = stored.name if stored else self.starting.name
        if (loaded := self._loaded.get(key)) is None or loaded in self._leaving:
            async with self._changing:
                loaded = self._loaded.get(key) or await self._load(stored)
        self._loaded[key] = self._loaded.pop(key)
        loaded.users += 1
        try:
            yield loaded
        finally:
            loaded.users -= 1
            self._released.set()

    async def unload(self, name: str | None) -> None:
        async with self._changing:
            if loaded := self._loaded.get(self.card(name).name):
                await self._drop([loaded])
                await asyncio.to_thread(self._share_memory)

    def close(self) -> None:
        for each in self._loaded.values():
            each.llm.close()

    def _find(self, name: str | None) -> StoredModel | None:
        """None for the starting model, which any name means that is not listed."""
        if not name or plain_name(name) in self._its_names:
            return None
        found = self._cache.find_model(name)
        is_other = found and found.is_runnable and plain_name(found.name) not in self._its_names
        return found if is_other else None

    def _card_of(self, stored: StoredModel | None) -> Card:
        if stored is None:
            return self.starting
        if loaded := self._loaded.get(stored.name):
            return loaded.card
        family, length = map(stored.config.get, ("model_type", "max_position_embeddings"))
        return Card(stored.name, stored.size, stored.modified, str(family or "unknown"), length)

    async def _load(self, stored: StoredModel | None) -> Loaded:
        card = self._card_of(stored)
        needed = _memory_for(stored.running_bytes if stored else card.size)
        if stored and needed > self._budget:
            message = (
                f"{card.name} needs about {size(needed)} of memory, and the server has "
                f"{size(self._budget)}. Choose a smaller model, or raise --memory-mb."
            )
            raise Failure(400, message, "model_too_large", "model")
        staying = sorted(self._loaded.values(), key=lambda each: each.users > 0)
        leaving = []
        while staying and (
            len(staying) >= MAX_LOADED
            or needed + _memory_of(staying) > _SHARE_FOR_WEIGHTS * self._budget
        ):
            leaving.append(staying.pop(0))
        await self._drop(leaving)
        logger.info("Loading %s...", card.name)
        await asyncio.to_thread(self._share_memory, needed)
        try:
            llm = await asyncio.to_thread(self._open, stored)
            loaded = self._loaded[card.name] = Loaded(_as_loaded(card, llm), llm)
        except PipelineError as error:
            raise Failure(400, str(error), "model_unavailable", "model") from error
        finally:
            await asyncio.to_thread(self._share_memory)
        return loaded

    async def _drop(self, leaving: list[Loaded]) -> None:
        """They finish the requests that they have, and take no new ones."""
        self._leaving = leaving
        try:
            while any(each.users for each in leaving):
                self._released.clear()
                await self._released.wait()
            for each in leaving:
                logger.info("Unloading %s.", each.card.name)
                del self._loaded[each.card.name]
                await asyncio.to_thread(each.llm.close)
        finally:
            self._leaving = []

    def _share_memory(self, coming: int = 0) -> None:
        loaded = list(self._loaded.values())
        spare = _SHARE_FOR_CACHES * (self._budget - _memory_of(loaded) - coming)
        for each in loaded:
            with suppress(PipelineError):  # it has been closed
                each.llm.limit_caches(max(0, int(spare / (len(loaded) + bool(coming)))))


def _as_loaded(card: Card, llm: StaticLLMPipeline) -> Card:
    return replace(
        card,
        size=llm.weight_bytes,
        family=llm.family,
        max_context=llm.max_context,
        chats=llm.has_chat_template,
        thinks=llm.thinks,
    )


def _memory_for(weight_bytes: int) -> int:
    """Without its KV caches."""
    return int(1.2 * weight_bytes + 300e6)


def _memory_of(models: list[Loaded]) -> int:
    return sum(_memory_for(each.card.size) for each in models)
