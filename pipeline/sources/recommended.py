"""Models to begin with, and their short names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recommended:
    hub_id: str
    memory_gb: float  # for a chat of 2,000 tokens; an estimate unless we have run it
    we_have_run: bool  # on a CPU
    needs_export: bool
    suits_npu: bool = True  # by its layers and the format of its weights


RECOMMENDED = {
    "smollm2-360m": Recommended("HuggingFaceTB/SmolLM2-360M-Instruct", 0.8, True, True),
    "smollm2-1.7b": Recommended("HuggingFaceTB/SmolLM2-1.7B-Instruct", 2.7, True, True),
    "phi-3.5-mini": Recommended("OpenVINO/Phi-3.5-mini-instruct-int4-cw-ov", 4, False, False),
    "mistral-7b": Recommended("OpenVINO/Mistral-7B-Instruct-v0.3-int4-cw-ov", 6, False, False),
    "qwen3-8b": Recommended("OpenVINO/Qwen3-8B-int4-cw-ov", 7, False, False),
}
SUGGESTION = (
    f"One that runs is {RECOMMENDED['smollm2-1.7b'].hub_id}. For others, run: static-llm models"
)


def spelled_out(name: str) -> str:
    """The Hub id for a short name. Any other stays as it is."""
    return RECOMMENDED[name.lower()].hub_id if name.lower() in RECOMMENDED else name
