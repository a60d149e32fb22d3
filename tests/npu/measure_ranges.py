"""Prints the largest value at each kind of operation: python -m tests.npu.measure_ranges MODEL"""

import sys
from collections import defaultdict

from pipeline import StaticLLMPipeline
from pipeline.ir.nodes import consumers
from tests.npu.emulator import emulated, unprotected

CHAT = [
    {"role": "user", "content": "What does this print?\n\nfor n in range(3):\n    print(n * 1024)"},
    {"role": "assistant", "content": "It prints 0, 1024 and 2048, each on a line of its own."},
    {"role": "user", "content": "Merci ! 请用中文再解释一次。 Then name the capital of Peru."},
]


def kind_of(node):
    kind, name = node.get_type_name(), node.get_friendly_name()
    readers = {reader.get_type_name() for reader in consumers(node)}
    if kind == "Add" and "Softmax" in readers:
        return "scores plus mask"
    if kind == "Add" and readers & {"Power", "Abs"}:
        return "residual stream"
    if kind == "MatMul":
        parts = (
            "q_proj",
            "k_proj",
            "v_proj",
            "o_proj",
            "gate_proj",
            "up_proj",
            "down_proj",
            "lm_head",
            "rotary",
        )
        return next(
            (part for part in parts if part in name), "scores" if "Add" in readers else kind
        )
    return "gate times up" if kind == "Multiply" and ".mlp/" in name else kind


def measure(model, ids, **arguments):
    engine, largest = emulated(model, max_context=256, prefill_rows=len(ids), **arguments)
    logits, by_kind = engine.all_logits(ids), defaultdict(float)
    for node, value in largest.items():
        by_kind[kind_of(node)] = max(by_kind[kind_of(node)], value)
    return logits, by_kind


def main(model):
    ids = StaticLLMPipeline(model, "CPU").encode(CHAT)
    with unprotected() as store:
        exact, before = measure(model, ids, rounding=False, store=store)
    rounded, after = measure(model, ids)
    print(f"{'Operation':20}{'as exported, f32':>20}{'protected, fp16':>20}")
    for kind in sorted(before | after, key=lambda kind: -before[kind]):
        print(f"{kind:20}{before[kind]:20,.1f}{after[kind]:20,.1f}")
    agreement = (exact.argmax(1) == rounded.argmax(1)).mean()
    print(
        f"{len(ids)} tokens: logits differ by at most {abs(exact - rounded).max():.2f}, "
        f"and the top token agrees for {agreement:.1%}."
    )


if __name__ == "__main__":
    main(sys.argv[1])
