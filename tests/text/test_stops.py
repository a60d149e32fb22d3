import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.text.stops import StopFilter


@pytest.mark.parametrize(
    ("stops", "pushed", "emitted", "stopped"),
    [
        (["END"], ["a END b", "c"], ["a ", "", ""], True),
        (["END"], ["a E", "N", "D b"], ["a ", "", "", ""], True),
        (["END"], ["a E", "N"], ["a ", "", "EN"], False),
        (["END"], ["a E", "NE", "x"], ["a ", "EN", "Ex", ""], False),
        (["aab"], ["aaa", "b"], ["a", "", ""], True),
        ([], ["a", "b"], ["a", "b", ""], False),
    ],
)
def test_text_is_held_only_while_it_may_begin_a_stop(stops, pushed, emitted, stopped):
    stop_filter = StopFilter(stops)
    assert [*map(stop_filter.push, pushed), stop_filter.finish()] == emitted
    assert stop_filter.stopped == stopped


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("ab你", min_size=1, max_size=4), max_size=3), st.lists(st.text("ab你")))
def test_the_result_does_not_depend_on_how_the_text_is_cut(stops, pushed):
    text = "".join(pushed)
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    stop_filter = StopFilter(stops)
    emitted = "".join(map(stop_filter.push, pushed)) + stop_filter.finish()
    assert emitted == (text[: min(found)[1]] if found else text)
    assert stop_filter.stopped == bool(found)
