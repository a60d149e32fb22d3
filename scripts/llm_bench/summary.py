"""A run in one table: our medians beside those of each peer at its best setting."""

from llm_bench.lineup import GENAI, LLAMA, is_ours
from llm_bench.markdown import table
from llm_bench.results import Run

# Part, figure and name. For every one, less is better.
_MEASURES = (
    ("lengths", "first_token_ms", "First token, prompt of {}, ms"),
    ("lengths", "token_ms", "Time per token after {}, ms"),
    ("follow-up", "first_token_ms", "First token, short turn {}, ms"),
    ("workloads", "token_ms", "Time per token, {}, ms"),
    ("unguessable", "token_ms", "Time per token, {}, ms"),
    ("unguessable", "first_token_ms", "First token, {}, ms"),
    ("turns", "token_ms", "Time per token, {}, ms"),
    ("batches", "token_ms", "Time per token written, {}, ms"),
    ("classify", "seconds", "Classifications, {}, s"),
    ("short-beside-long", "wait_ratio", "First token {}, over that alone"),
    ("memory", "peak_mb", "Peak memory, {}, MB"),
    ("memory", "first_run_peak_mb", "Peak memory, {}, first run, MB"),
    ("startup", "start_seconds", "Start to first token, {}, s"),
    ("gap", "gap_ratio", "Longest gap over the median gap, {}"),
    ("server", "token_ratio", "Time per token {}, over the API alone"),
    ("server", "added_first_ms", "Added to the first token {}, ms"),
    ("busy-thread", "token_ratio", "Time per token {}, over the API alone"),
)


def summary(run: Run) -> str:
    all_ours = sorted(filter(is_ours, run.distinct("engine")))
    rows = []
    for part, figure, name in _MEASURES:
        for case in run.distinct("case", part=part):
            medians = run.medians(part, case, figure)
            genai, llama = _best(medians, GENAI), _best(medians, LLAMA)
            best = min(filter(None, (genai, llama)), default=None)
            # Peers get their row even where none of our engines ran.
            for engine in [e for e in all_ours if e in medians] or ([""] if medians else []):
                ours = medians.get(engine)
                which = f" ({engine})" if engine and len(all_ours) > 1 else ""
                ratios = [f"{peer / ours:.2f}x" if peer and ours else "" for peer in (best, genai)]
                rows.append([name.format(case) + which, *map(_cell, (ours, genai, llama)), *ratios])
    heading = all_ours[0] if len(all_ours) == 1 else "ours"
    return table(["measure", heading, "GenAI", "llama.cpp", "vs best peer", "vs GenAI"], rows)


def _best(medians: dict[str, float], family: str) -> float | None:
    return min((value for name, value in medians.items() if name.startswith(family)), default=None)


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
