"""Which graph takes which tokens."""

import pytest

from pipeline.device.shapes import Shapes
from pipeline.engine.scheduler import Demand, Scheduler, Step

SHAPES = Shapes(1, (8, 32, 128), windows=(256, 512), max_context=500, balance=10)
DECODE = Demand(9, 1, decodes=True)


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
    while (start := sum(step.counts[0] for step in steps)) < length:
        steps.append(scheduler.schedule([Demand(start, length - start)]))
    assert ([step.rows for step in steps], start) == (rows, length)


@pytest.mark.parametrize(
    ("start", "allowed", "room"),
    [(10, 99, 7), (10, 3, 2), (97, 99, 2), (100, 99, 7), (254, 99, 1), (499, 1, 0)],
)
def test_drafts_stop_at_the_reply_the_rope_switch_the_window_and_the_context(start, allowed, room):
    assert Scheduler(SHAPES, 100, follow_timings=True).draft_room(start, allowed) == room


@pytest.mark.parametrize(("follow_timings", "rows"), [(True, 1), (False, 8)])
def test_drafts_run_while_they_are_measured_to_pay(follow_timings, rows):
    scheduler = Scheduler(SHAPES, None, follow_timings)

    def decode(start, *chances):
        return scheduler.schedule([Demand(start, 1, True, chances)])

    assert [decode(10, 0.05), decode(10, 0.9, 0.9)] == [Step(1, [1]), Step(8, [3])]
    for _ in range(4):
        scheduler.record(1, 10, seconds=1)
        scheduler.record(8, 10, seconds=5)
    assert decode(10, 0.9, 0.9).rows == rows
    assert decode(300, 0.9, 0.9).rows == 8  # attention costs otherwise there


def scheduled(*demands):
    return Scheduler(SHAPES, None, follow_timings=True).schedule(demands)


def test_decoding_forced_tokens_and_prompts_share_a_call_and_the_shortest_prompt_goes_first():
    demands = [DECODE, Demand(0, 400), Demand(9, 1, True, [1.0, 1.0]), Demand(0, 20, arrival=1)]
    assert scheduled(*demands) == Step(128, [1, 104, 3, 20])


def test_spare_rows_go_to_the_likeliest_drafts():
    drafting = [Demand(9, 1, True, chances) for chances in ([0.9] * 7, [0.3], [0.8])]
    assert scheduled(*drafting) == Step(8, [5, 1, 2])


def test_neither_many_replies_nor_short_prompts_starve_a_long_prompt():
    assert scheduled(*[DECODE] * 200, Demand(0, 400)).counts[-1] == 64
    scheduler = Scheduler(SHAPES, None, follow_timings=True)
    demands = [Demand(0, 400), *(Demand(0, 64, arrival=1) for _ in range(9))]
    assert any(scheduler.schedule(demands).counts[0] for _ in range(4))
