"""Refuse, from config.json alone, what is known not to work. The graph rewrite judges the rest."""

from typing import Any

from pipeline.errors import UnsupportedModel

_RECURRENT_TYPES = (
    "bamba",
    "falcon_h1",
    "falcon_mamba",
    "granitemoehybrid",
    "jamba",
    "lfm",
    "mamba",
    "nemotron_h",
    "qwen3_5",
    "qwen3_next",
    "recurrent_gemma",
    "rwkv",
    "xlstm",
    "zamba",
)
_RECURRENT_LAYERS = ("conv", "linear_attention", "mamba", "recurrent")
_ALIBI_TYPES = ("bloom", "mpt")
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")


def check_architecture(name: str, config: dict[str, Any]) -> None:
    if obstacle := _obstacle(config):
        raise UnsupportedModel(
            f"{name} cannot run here: {obstacle}. Choose a decoder-only text model, such as a "
            "Llama, Qwen, Phi, Gemma or Mistral."
        )


def _obstacle(config: dict[str, Any]) -> str | None:
    model_type = str(config.get("model_type"))
    layers = config.get("layer_types") or []
    if config.get("is_encoder_decoder"):
        return f"it is an encoder-decoder ({model_type})"
    if model_type.startswith(_RECURRENT_TYPES) or any(kind in _RECURRENT_LAYERS for kind in layers):
        return f"it has recurrent state ({model_type}), which a KV cache cannot hold"
    if "vision_config" in config or "audio_config" in config:
        return f"it is a multimodal model ({model_type})"
    if model_type == "gpt_oss":
        return f"it has attention sinks ({model_type})"
    if model_type in _ALIBI_TYPES or config.get("alibi"):
        return f"it has a bias on its attention scores, ALiBi ({model_type})"
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        return "its attention is not causal"
    classes = [str(name) for name in config.get("architectures") or []]
    declared = [*classes, *(config.get("auto_map") or [])]
    if classes and not any(name.endswith(_CAUSAL_CLASSES) for name in declared):
        return f"it is a {classes[0]}, not a causal language model"
    return None
