"""Whole replies to a list of prompts, of which a bounded number run at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from pipeline.api.driver import Driver
from pipeline.decoding.request import Prompt
from pipeline.engine.sequence import Progress, Sequence
from pipeline.errors import ContextOverflow, InvalidInput
from pipeline.reply import Reply

AT_ONCE = 16  # more take memory, and are little faster
_BAR_AFTER_SECONDS = 2


def check_prompts(prompts: object, check: Callable[[Prompt], object]) -> list[Prompt]:
    """Checks every prompt before any is run, so that a bad one wastes no finished replies."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidInput(f"prompts must be a list of prompts, not a {type(prompts).__name__}.")
    listed = list(prompts)
    for index, prompt in enumerate(listed):
        try:
            check(prompt)
        except InvalidInput as error:
            raise InvalidInput(f"prompts[{index}]: {error}") from None
        except ContextOverflow as error:
            raise ContextOverflow(error.prompt_tokens, error.max_context, index) from None
    return listed


@contextmanager
def counting(total: int, on_progress: Progress | None) -> Iterator[Callable[[int], None]]:
    """Without a callback, a terminal gets a bar once the list has turned out to be slow."""
    from tqdm import tqdm

    hidden = True if on_progress else None
    with tqdm(
        total=total, unit="reply", delay=_BAR_AFTER_SECONDS, leave=False, disable=hidden
    ) as bar:
        yield lambda done: on_progress(done, total) if on_progress else bar.update(done - bar.n)


def replies_to(
    sequences: Iterable[Sequence], driver: Driver, count: Callable[[int], None] = lambda done: None
) -> list[Reply]:
    coming = enumerate(sequences)
    replies: dict[int, Reply] = {}
    running: dict[int, Sequence] = {}
    try:
        while True:
            for index, sequence in islice(coming, AT_ONCE - len(running)):
                running[index] = sequence
                driver.start(sequence)
            if not running:
                return [replies[index] for index in range(len(replies))]
            driver.step_until(lambda: any(each.is_finished for each in running.values()))
            for index, sequence in list(running.items()):
                if sequence.error:
                    raise sequence.error
                if sequence.reply:
                    replies[index] = sequence.reply
                    del running[index]
                    count(len(replies))
    finally:
        for sequence in running.values():
            sequence.close()
