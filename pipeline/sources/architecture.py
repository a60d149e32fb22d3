"""Refuse, from config.json alone, what is known not to work. The graph rewrite judges the rest."""

from typing import Any

from pipeline.errors import UnsupportedModel
from pipeline.sources.recommended import SUGGESTION

# Their exports keep a state that the paged-attention pass does not know, or have no attention.
_RECURRENT_TYPES = (
    "bamba",
    "falcon_h1",
    "falcon_mamba",
    "jamba",
    "mamba",
    "nemotron_h",
    "recurrent_gemma",
    "rwkv",
    "xlstm",
    "zamba",
)
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")
_GENERATING_CLASSES = (*_CAUSAL_CLASSES, "ForConditionalGeneration")


def check_architecture(name: str, config: dict[str, Any]) -> None:
    if obstacle := _obstacle(config):
        raise UnsupportedModel(f"{name} cannot run here: {obstacle}. {SUGGESTION}")


def is_multimodal(config: dict[str, Any]) -> bool:
    """Whether it has a text model beside others, and generates text with it."""
    generates = any(name.endswith(_GENERATING_CLASSES) for name in _classes(config))
    return generates and isinstance(config.get("text_config"), dict)


def _classes(config: dict[str, Any]) -> list[str]:
    return [str(name) for name in config.get("architectures") or []]


def _obstacle(config: dict[str, Any]) -> str | None:
    model_type = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        return f"it is an encoder-decoder ({model_type})"
    if model_type.startswith(_RECURRENT_TYPES):
        return f"its kind of recurrent state ({model_type}) is not supported"
    if is_multimodal(config):
        return _obstacle(config["text_config"] | {"architectures": []})
    if "vision_config" in config or "audio_config" in config:
        return f"it is a multimodal model ({model_type}) with no text model of its own"
    if (
        config.get("use_bidirectional_attention") in (True, "all")
        or config.get("is_causal") is False
    ):
        return "its attention is not causal"
    classes = _classes(config)
    declared = [*classes, *(config.get("auto_map") or [])]
    if classes and not any(name.endswith(_CAUSAL_CLASSES) for name in declared):
        return f"it is a {classes[0]}, not a causal language model"
    return None
