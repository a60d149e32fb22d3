"""Takes a text through the model, and keeps its cache and the copies that built it."""

from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from pipeline import StaticLLMPipeline
from pipeline.api import Copy, recording_copies


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    layers: list[tuple[np.ndarray, np.ndarray]]
    copies: list[Copy]


def run_text(llm: StaticLLMPipeline, text: str) -> Run:
    token_ids = llm.encode(text)
    with recording_copies() as copies, tqdm(total=len(token_ids), leave=False, disable=None) as bar:
        stream = llm.stream(
            token_ids,
            on_progress=lambda done, total: bar.update(done - bar.n),
            max_new_tokens=2,
            temperature=0,
            ignore_eos=True,
        )
        next(stream, None)  # the cache now holds the text, and nothing else
        layers = llm.kv_cache()
        list(stream)  # one more step, to see its copy too
    return Run(token_ids, layers, copies)
