"""Measures how far each weight format is from transformers in f32, beside optimum-intel.

For a GGUF type, the peer is llama.cpp on the same file.

Every engine reads the same chats. At each position its distribution for the next token is compared
with the reference's: KL(reference || engine) in nats, and whether the likeliest token is the same.
"""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from llm_bench.engines.ours import opened

from pipeline import MissingExtra
from pipeline.api import CACHE_TYPES
from pipeline.cli import DEFAULT_MODEL, run_command
from pipeline.sources import WEIGHT_FORMATS, ModelFiles
from pipeline.sources.child import can_run as has_export_extra
from pipeline.store import Store

# isort: split
import numpy as np
from llm_bench import machine, models
from llm_bench.markdown import table
from llm_bench.prompts import Prompts, read, user
from llm_bench.results import write_json

log = logging.getLogger("pipeline.bench")

Logits = Callable[[list[int]], np.ndarray]
OPTIMUM, LLAMA = "optimum-intel", "llama.cpp"
OPENING_TOKENS = (
    30  # of a chat, which are the template's own. The first alone can outweigh the rest.
)
_ROWS_AT_ONCE = 64


def sequences(prompts: Prompts, tokens: int, joined: bool) -> list[list[int]]:
    """``tokens`` in all: separate chats, or one long one. The texts repeat if they run out."""
    chats = [
        [user(chat["user"].strip()), {"role": "assistant", "content": chat["assistant"].strip()}]
        for chat in read("quality")["chats"]
    ]
    if joined:
        chats = [[message for chat in chats for message in chat]]
        while len(prompts.encode(chats[0])) < tokens:
            chats[0] *= 2
    found = []
    for chat in cycle(chats):
        found.append(prompts.encode(chat)[:tokens])
        if not (tokens := tokens - len(found[-1])):
            break
    return found


def divergence(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """KL(reference || logits) for each row."""
    rows = []
    for start in range(0, len(reference), _ROWS_AT_ONCE):
        p, q = (_log_softmax(x[start : start + _ROWS_AT_ONCE]) for x in (reference, logits))
        rows.append((np.exp(p) * (p - q)).sum(axis=1))
    return np.concatenate(rows)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def score(logits: Logits, texts: list[list[int]], references: list[np.ndarray]) -> dict[str, float]:
    divergences, agreements = [], []
    for ids, reference in zip(texts, references, strict=True):
        found = logits(ids)
        width = min(found.shape[1], reference.shape[1])  # a head may be wider than the vocabulary
        divergences.append(divergence(reference[:, :width], found[:, :width]))
        agreements.append(reference.argmax(axis=1) == found.argmax(axis=1))
    kl = np.concatenate(divergences)
    later = np.concatenate([each[OPENING_TOKENS:] for each in divergences])
    return {
        "mean_kl": float(kl.mean()),
        "mean_kl_after_opening": float(later.mean()) if len(later) else 0.0,
        "standard_error": float(kl.std() / len(kl) ** 0.5),
        "p99_kl": float(np.quantile(kl, 0.99)),
        "top_token_agreement": float(np.concatenate(agreements).mean()),
    }


def logits_of(model: Any) -> Logits:
    """For a model with the interface of transformers."""
    import torch

    @torch.no_grad()
    def logits(ids: list[int]) -> np.ndarray:
        tokens = torch.tensor([ids])
        return model(tokens, attention_mask=torch.ones_like(tokens)).logits[0].numpy()

    return logits


def reference_logits(checkpoint: Path, texts: list[list[int]]) -> list[np.ndarray]:
    import torch
    from transformers import AutoModelForCausalLM

    log.info("Computing the reference...")
    model = AutoModelForCausalLM.from_pretrained(  # eager, because SDPA skips soft-capping
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    )
    return list(map(logits_of(model), texts))


def llama_logits(file: Path, context: int) -> Logits:
    from llama_cpp import Llama

    model = Llama(str(file), logits_all=True, n_ctx=context, verbose=False)

    def logits(ids: list[int]) -> np.ndarray:
        model.reset()
        model.eval(ids)
        return model.scores[: len(ids)]

    return logits


def engines(
    args: argparse.Namespace, model: ModelFiles, weights: str, store: Store
) -> Iterator[tuple[str, Logits]]:
    for kv in args.kv:
        with opened(model.folder, args.device, kv=kv, cache_dir=args.cache_dir) as llm:
            yield f"ours, {kv} cache", llm.logits
    if weights in models.GGUF_TYPES:
        file = models.gguf_for(args.model, weights, store)
        for other in args.convert_to:
            with opened(file, args.device, other, cache_dir=args.cache_dir) as llm:
                yield f"ours, as {other}", llm.logits
        yield LLAMA, llama_logits(file, args.tokens)
    elif args.optimum:
        from optimum.intel import OVModelForCausalLM

        # It would otherwise write a compiled model into the IR's folder.
        peer = OVModelForCausalLM.from_pretrained(model.folder, ov_config={"CACHE_DIR": ""})
        yield OPTIMUM, logits_of(peer)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a checkpoint's Hub id or folder")
    add("--device", choices=("CPU", "NPU"), default="CPU", help="ours; optimum-intel uses the CPU")
    add(
        "--weights",
        nargs="+",
        choices=WEIGHT_FORMATS + models.GGUF_TYPES,
        default=["fp16", "int8", "int4"],
    )
    add("--convert-to", nargs="+", choices=WEIGHT_FORMATS, default=[], help="GGUF files, also")
    add("--kv", nargs="+", choices=CACHE_TYPES, default=CACHE_TYPES)
    add("--optimum", action=argparse.BooleanOptionalAction, default=True, help="run the peer")
    add("--tokens", type=int, default=1000, help="positions to compare (default: %(default)s)")
    add("--joined", action="store_true", help="one long chat instead of several short ones")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--cache-dir", metavar="FOLDER", help="for exports and compiled models")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    return args


def row(result: dict[str, Any], results: list[dict[str, Any]]) -> list[str]:
    same_weights = {r["engine"]: r["mean_kl"] for r in results if r["weights"] == result["weights"]}
    others = (LLAMA if LLAMA in same_weights else OPTIMUM, "ours, fp16 cache")
    return [
        result["weights"],
        result["engine"],
        f"{result['mean_kl']:.5f} ± {result['standard_error']:.5f}",
        f"{result['mean_kl_after_opening']:.5f}",
        f"{result['p99_kl']:.4f}",
        f"{result['top_token_agreement']:.1%}",
        *(
            f"{result['mean_kl'] - same_weights[other]:+.5f}"
            if other in same_weights and result["engine"] not in (other, OPTIMUM, LLAMA)
            else ""
            for other in others
        ),
    ]


def main() -> None:
    args = parse_arguments()
    if not has_export_extra():
        raise MissingExtra("The reference", "export")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage events
    store, checkpoint = Store(args.cache_dir), models.checkpoint_of(args.model)
    exports = [models.exported(args.model, weights, args.device, store) for weights in args.weights]
    texts = sequences(Prompts(exports[0], store), args.tokens, args.joined)
    references = reference_logits(checkpoint, texts)
    results: list[dict[str, Any]] = []
    report = {
        "model": exports[0].name,
        "device": args.device,
        "sequence_lengths": [len(ids) for ids in texts],
        "machine": machine.describe(),
        "results": results,
    }
    formats = map(models.format_of, exports, args.weights, strict=True)
    for weights, model in dict(zip(formats, exports, strict=True)).items():
        for name, logits in engines(args, model, weights, store):
            results.append({"weights": weights, "engine": name, **score(logits, texts, references)})
            log.info("%s weights, %s: mean KL %.5f", weights, name, results[-1]["mean_kl"])
            if args.json:
                write_json(args.json, report)
    print(f"{exports[0].name} on {args.tokens:,} tokens, against transformers in f32\n")
    headings = [
        "Weights",
        "Engine",
        "Mean KL",
        "After the opening",
        "99th percentile",
        "Same top token",
    ]
    headings += ["KL over the peer", "KL over fp16 cache"]
    print(table(headings, [row(result, results) for result in results]))


if __name__ == "__main__":
    run_command(main)
