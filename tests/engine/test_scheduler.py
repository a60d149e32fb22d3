"""Which graph takes which tokens."""

import pytest

from pipeline.device.shapes import Shapes
from pipeline.engine.scheduler import Scheduler

SHAPES = Shapes(1, (8, 32, 128), windows=(256, 512), max_context=500, balance=10)


@pytest.mark.parametrize(
    ("length", "rows"),
    [
        (1, [1]),
        (5, [8]),
        (30, [32]),
        (40, [32, 8]),
        (70, [32, 32, 8]),
        (125, [128]),
        (257, [128, 128, 1]),
    ],
)
def test_a_prompt_takes_the_cheapest_calls(length, rows):
    scheduler, steps = Scheduler(SHAPES, None, follow_timings=True), []
    while (start := sum(step.count for step in steps)) < length:
        steps.append(scheduler.prefill(start, length))
    assert ([step.rows for step in steps], start) == (rows, length)
    assert steps[-1].window == (256 if length <= 256 else 512)


@pytest.mark.parametrize(
    ("start", "allowed", "room"),
    [(10, 99, 7), (10, 3, 2), (97, 99, 2), (100, 99, 7), (254, 99, 1), (499, 1, 0)],
)
def test_drafts_stop_at_the_reply_the_rope_switch_the_window_and_the_context(start, allowed, room):
    assert Scheduler(SHAPES, 100, follow_timings=True).draft_room(start, allowed) == room


@pytest.mark.parametrize(("follow_timings", "rows"), [(True, 1), (False, 8)])
def test_drafts_run_while_they_are_measured_to_pay(follow_timings, rows):
    scheduler = Scheduler(SHAPES, None, follow_timings)
    narrow, wide = scheduler.decode(10, [0.05]), scheduler.decode(10, [0.9, 0.9])
    assert [(step.rows, step.count) for step in (narrow, wide)] == [(1, 1), (8, 3)]
    for _ in range(4):
        scheduler.record(narrow, seconds=1)
        scheduler.record(wide, seconds=5)
    assert scheduler.decode(10, [0.9, 0.9]).rows == rows
    assert scheduler.decode(300, [0.9, 0.9]).rows == 8  # attention costs otherwise there
