"""Has a model write text of its own, and records what its projections read meanwhile."""

from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np
import openvino as ov
from tqdm import trange
from transformers import PreTrainedTokenizerFast

from pipeline.core import CORE
from pipeline.sources.files import CONFIG, read_settings

# Each begins one text. The model finishes the request, and then answers it.
_REQUESTS = (
    *(
        "What is",
        "What are the",
        "Why do",
        "Why did",
        "How do I",
        "How does",
        "How many",
        "Who was",
    ),
    *("Explain", "Compare", "Describe", "Summarize this", "Rewrite this", "Give me five", "Plan a"),
    *("Write a story about", "Write an email to", "I need advice on", "Solve", "Calculate"),
    *("Write a Python function", "Fix this JavaScript", "Write a SQL query", "Return JSON that"),
    *("Translate into French", "¿Cuál es", "Warum ist", "请解释"),
)
_DOCUMENTS = ("The history of", "In this study, we", "import", "Chapter 1")
_TOKENS = 256  # of each text
_LONGEST_PROMPT = 64  # a template's own system prompt can be longer than a whole text
_TEMPERATURE = 0.9
# The error's weight for the template's opening tokens, which all later tokens attend to.
_OPENING_EMPHASIS = 4
_LARGEST = np.finfo(np.float16).max


def record_inputs(
    model: ov.Model, values: list[ov.Output], text_folder: Path, scratch: Path
) -> tuple[list[Path], np.ndarray]:
    """For each of ``values``, a file of fp16 ``[tokens, width]``; and each token's error weight."""
    outputs = [model.get_results()[0].input_value(0), *values]
    tapped = ov.Model(outputs, model.get_sinks(), model.get_parameters())
    compiled = CORE.compile_model(tapped, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request, names = compiled.create_infer_request(), {n for p in model.inputs for n in p.names}
    prompts, random = _prompts(text_folder), np.random.default_rng(0)
    files = [scratch / f"inputs-{index}" for index in range(len(values))]
    limit = read_settings(text_folder / CONFIG).get("max_position_embeddings") or _TOKENS
    sampled = np.zeros(len(prompts), int)
    emphasis = np.ones((min(_TOKENS, limit), len(prompts)), np.float32)
    opening = takewhile(
        lambda ids: len(set(ids)) == 1, zip(*prompts[: len(_REQUESTS)], strict=False)
    )
    emphasis[: len(list(opening)), : len(_REQUESTS)] = _OPENING_EMPHASIS
    for position in trange(len(emphasis), desc="Writing text to fit int4 to", unit="step"):
        pairs = zip(prompts, sampled, strict=True)
        inputs = {
            "input_ids": np.array([ids[position : position + 1] or [new] for ids, new in pairs]),
            "attention_mask": np.ones((len(prompts), position + 1), np.int64),
            "position_ids": np.full((len(prompts), 1), position),
            "beam_idx": np.arange(len(prompts), dtype=np.int32),
        }
        given = {name: value for name, value in inputs.items() if name in names}
        logits, *rows = request.infer(given, share_outputs=True).to_tuple()
        for file, array in zip(files, rows, strict=True):
            with file.open("ab") as stream:
                stream.write(array.clip(-_LARGEST, _LARGEST).astype(np.float16).data)
        sampled = np.argmax(logits[:, 0] / _TEMPERATURE + random.gumbel(size=logits[:, 0].shape), 1)
    return files, emphasis.ravel()


def _prompts(folder: Path) -> list[list[int]]:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def as_request(text: str) -> list[int]:
        for before in ([], [{"role": "system", "content": "Be helpful."}]):
            with suppress(Exception):  # a template may be absent, and can fail in any way
                messages = [*before, {"role": "user", "content": text}]
                chat = str(tokenizer.apply_chat_template(messages, tokenize=False))
                begun = chat[: chat.rindex(text) + len(text)]
                if len(ids := tokenizer.encode(begun, add_special_tokens=False)) <= _LONGEST_PROMPT:
                    return ids
        return tokenizer.encode(text)

    return [*map(as_request, _REQUESTS), *map(tokenizer.encode, _DOCUMENTS)]
