"""Which graph takes which tokens."""

import pytest

from pipeline.device.shapes import Shapes
from pipeline.engine.costs import Costs
from pipeline.engine.scheduler import Demand, Scheduler, Step

SHAPES = Shapes(1, (8, 32, 128), windows=(256, 512), max_context=500, balance=10)
DECODE = Demand(9, 1, decodes=True)


def new_scheduler(rope_switches=(), costs=None):
    return Scheduler(SHAPES, rope_switches, costs or Costs(SHAPES))


def timed(one_row, eight_rows, attention=0.0):
    """With the seconds of each graph, and those of attention for each query and block."""
    costs = Costs(SHAPES)
    for rows, seconds in [(1, one_row), (8, eight_rows)] * 3:
        for start, blocks in (10, 1), (4000, 16):
            spent = blocks * rows * attention
            costs.record(rows, seconds + spent, [(start, rows, spent)])
    return new_scheduler(costs=costs)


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
    scheduler, steps = new_scheduler(), []
    while (start := sum(step.counts[0] for step in steps)) < length:
        steps.append(scheduler.schedule([Demand(start, length - start)]))
    assert ([step.rows for step in steps], start) == (rows, length)


@pytest.mark.parametrize(
    ("start", "allowed", "room"),
    [(10, 99, 7), (10, 3, 2), (97, 99, 2), (100, 99, 7), (254, 99, 1), (499, 1, 0)],
)
def test_drafts_stop_at_the_reply_the_rope_switch_the_window_and_the_context(start, allowed, room):
    assert new_scheduler([100]).draft_room(start, allowed) == room


def test_drafts_run_while_they_are_measured_to_pay():
    def rows(scheduler, start, *chances):
        return scheduler.schedule([Demand(start, 1, True, chances)]).rows

    assert [rows(new_scheduler(), 10, 0.05), rows(new_scheduler(), 10, 0.9, 0.9)] == [1, 8]
    assert [rows(timed(1, slower), 10, 0.9, 0.9) for slower in (2, 5)] == [8, 1]
    assert [rows(timed(1, 1.1, attention=0.2), start, 0.17) for start in (10, 4000)] == [8, 1]


def test_a_graph_that_was_timed_in_a_bad_moment_is_tried_again():
    scheduler, tried = timed(1, 50), []
    for _ in range(500):
        tried.append(rows := scheduler.schedule([Demand(10, 1, True, [0.9, 0.9])]).rows)
        scheduler.costs.record(rows, 1 if rows == 1 else 1.3, [])
    assert (tried[0], tried[-1]) == (1, 8)


def test_a_predictor_is_asked_only_while_its_guesses_can_pay():
    def pays(sequences=1, cost=0.05, chances=(), usual=0.6):
        return timed(1, 1.3).guess_pays(10, sequences, cost, chances, min([1, *chances]), usual)

    assert pays() and pays(chances=[0.9, 0.8]) and pays(sequences=2)
    assert not pays(cost=1)
    assert not pays(usual=0.1)
    assert not pays(chances=[0.1, 0.01])
    assert not pays(chances=[0.99] * 7)  # there is no row for it
    assert not pays(sequences=5)


def scheduled(*demands):
    return new_scheduler().schedule(demands)


def test_decoding_forced_tokens_and_prompts_share_a_call_and_the_shortest_prompt_goes_first():
    demands = [DECODE, Demand(0, 400), Demand(9, 1, True, [1.0, 1.0]), Demand(0, 20, arrival=1)]
    assert scheduled(*demands) == Step(128, [1, 104, 3, 20])


def test_spare_rows_go_to_the_likeliest_drafts():
    drafting = [
        Demand(9, 1, True, chances) for chances in ([0.9, 0.8, 0.7, 0.6, 0.5], [0.3], [0.8])
    ]
    assert scheduled(*drafting) == Step(8, [5, 1, 2])


def test_neither_many_replies_nor_short_prompts_starve_a_long_prompt():
    assert scheduled(*[DECODE] * 200, Demand(0, 400)).counts[-1] == 64
    scheduler = new_scheduler()
    demands = [Demand(0, 400), *(Demand(0, 64, arrival=1) for _ in range(9))]
    assert any(scheduler.schedule(demands).counts[0] for _ in range(4))
