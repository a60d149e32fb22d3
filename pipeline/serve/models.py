"""The models that a request may name, and those of them that are in memory."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from pipeline import PipelineError, StaticLLMPipeline, UnsupportedModel
from pipeline.api import DiskCache, StoredModel
from pipeline.cli.tables import size
from pipeline.serve.failures import Failure, request_ended

logger = logging.getLogger(__name__)

MAX_LOADED = 3
_POLL_SECONDS = 0.05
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
    """A model stays until another needs its memory. Its coroutines share one event loop."""

    def __init__(self, open_model: Opener, cache: DiskCache, budget: int, given_name: str) -> None:
        self._open, self._cache, self._budget = open_model, cache, budget
        llm = open_model(None)
        self.device = llm.device
        self.starting = _as_loaded(Card(llm.name, 0, time.time(), "", None), llm)
        self._given_name, self._given = given_name, cache.find_model(given_name)
        self._loaded = {llm.name: Loaded(self.starting, llm)}  # least recently used first
        self._changing = asyncio.Lock()
        self._leaving: list[Loaded] = []
        self._unsupported: set[str] = set()
        self._share_memory()

    @property
    def loaded(self) -> list[Card]:
        return [each.card for each in self._loaded.values()]

    async def cards(self) -> list[Card]:
        """The starting model's is the first."""
        stored = filter(self._is_offered, await asyncio.to_thread(self._cache.models))
        return [self.starting, *map(self._card_of, stored)]

    async def card(self, name: str | None) -> Card:
        return (await self._find(name))[0]

    @asynccontextmanager
    async def using(self, name: str | None, is_wanted: Callable[[], bool]) -> AsyncIterator[Loaded]:
        """Nothing more is loaded or unloaded for a request once ``is_wanted()`` is false."""
        loaded = self._loaded.get((await self.card(name)).name)
        if loaded is None or loaded in self._leaving:
            async with self._changing:
                card, stored = await self._find(name)
                loaded = self._loaded.get(card.name) or await self._load(card, stored, is_wanted)
        self._loaded[loaded.card.name] = self._loaded.pop(loaded.card.name)
        loaded.users += 1
        try:
            yield loaded
        finally:
            loaded.users -= 1

    async def unload(self, card: Card) -> None:
        async with self._changing:
            if loaded := self._loaded.get(card.name):
                await self._drop([loaded], lambda: True)
                await asyncio.to_thread(self._share_memory)

    def close(self) -> None:
        for each in self._loaded.values():
            each.llm.close()

    async def _find(self, name: str | None) -> tuple[Card, StoredModel | None]:
        """A name that is not listed means the starting model."""
        if name in self._loaded:
            return self._loaded[name].card, None
        if name and name != self.starting.name:
            stored = await asyncio.to_thread(self._cache.find_model, name)
            if stored and self._is_offered(stored):
                return self._card_of(stored), stored
        return self.starting, None

    def _is_offered(self, stored: StoredModel) -> bool:
        """False for the starting model, which is listed apart, and for one that needs an export.

        An export would take minutes, and may take more memory than the budget has.
        """
        was_given = stored.name.partition(":")[0].lower() in self._given_name.lower()
        is_starting = (was_given and stored.label == self.starting.name) or (
            self._given and stored.name == self._given.name
        )
        return not (stored.needs_export or is_starting or stored.name == self.starting.name)

    def _card_of(self, stored: StoredModel) -> Card:
        if loaded := self._loaded.get(stored.name):
            return loaded.card
        family, length = map(stored.config.get, ("model_type", "max_position_embeddings"))
        return Card(stored.name, stored.size, stored.modified, str(family or "unknown"), length)

    async def _load(
        self, card: Card, stored: StoredModel | None, is_wanted: Callable[[], bool]
    ) -> Loaded:
        needed = _memory_for(stored.running_bytes if stored else card.size)
        if stored and needed > self._budget:
            message = (
                f"{card.name} needs about {size(needed)} of memory, and the server has "
                f"{size(self._budget)}. Choose a smaller model, or raise --memory-mb."
            )
            raise Failure(400, message, "model_too_large", "model")
        if card.name in self._unsupported:
            raise _unavailable(card, 400)
        staying, leaving = sorted(self._loaded.values(), key=lambda each: each.users > 0), []
        while staying and (
            len(staying) >= MAX_LOADED
            or needed + _memory_of(staying) > _SHARE_FOR_WEIGHTS * self._budget
        ):
            leaving.append(staying.pop(0))
        await self._drop(leaving, is_wanted)
        logger.info("Loading %s...", card.name)
        await asyncio.to_thread(self._share_memory, needed)
        try:
            llm = await asyncio.to_thread(self._open, stored)
            loaded = self._loaded[card.name] = Loaded(_as_loaded(card, llm), llm)
        except PipelineError as error:
            logger.info("%s", error)  # it may name paths, which are not for clients
            if isinstance(error, UnsupportedModel):
                self._unsupported.add(card.name)
            raise _unavailable(card, 400 if card.name in self._unsupported else 503) from error
        finally:
            await asyncio.to_thread(self._share_memory)
        return loaded

    async def _drop(self, leaving: list[Loaded], is_wanted: Callable[[], bool]) -> None:
        """Unloads them once their requests have finished. They take no new ones meanwhile."""
        self._leaving = leaving
        try:
            while is_wanted() and any(each.users for each in leaving):
                await asyncio.sleep(_POLL_SECONDS)
            if not is_wanted():
                raise request_ended()
            for each in leaving:
                logger.info("Unloading %s.", each.card.name)
                del self._loaded[each.card.name]
                await asyncio.to_thread(each.llm.close)
        finally:
            self._leaving = []

    def _share_memory(self, coming: int = 0) -> None:
        """Splits spare memory evenly among KV caches. ``coming`` is for a model about to load."""
        loaded = list(self._loaded.values())
        spare = _SHARE_FOR_CACHES * (self._budget - _memory_of(loaded) - coming)
        for each in loaded:
            with suppress(PipelineError):  # it has been closed
                each.llm.limit_caches(max(0, int(spare / (len(loaded) + bool(coming)))))


def _unavailable(card: Card, status: int) -> Failure:
    message = f"{card.name} cannot be loaded. The server's log says why."
    return Failure(status, message, "model_unavailable", "model")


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
    """An estimate of the bytes that a loaded model takes, without its KV caches."""
    return int(1.2 * weight_bytes + 300e6)


def _memory_of(models: list[Loaded]) -> int:
    return sum(_memory_for(each.card.size) for each in models)
