"""A tiny EAGLE-3 head with random weights, for the tiny Llama, as optimum-intel exports it."""

import warnings
from unittest.mock import patch

import torch

from tests.support.checkpoints import VOCABULARY_SIZE
from tests.support.models import STORE, _made_with

SETTINGS = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY_SIZE,
    "draft_vocab_size": 100,
    "rope_theta": 500.0,
}


def torch_head():
    from optimum.exporters.openvino.model_patcher import LlamaEagle3ForCausalLM
    from transformers import LlamaConfig

    head, generator = LlamaEagle3ForCausalLM(LlamaConfig(**SETTINGS)), torch.Generator()
    generator.manual_seed(0)
    for weights in head.parameters():
        noise = torch.randn(weights.shape, generator=generator)
        weights.data = 1 + noise / 4 if noise.ndim == 1 else noise / noise.shape[1] ** 0.5
    head.model.d2t[:] = 5 + 2 * torch.arange(SETTINGS["draft_vocab_size"])
    return head.eval()


def exported_head():
    """A folder with ``checkpoint`` and ``ir``."""

    def build(folder):
        from optimum.exporters.openvino import main_export
        from safetensors.torch import save_file

        head = torch_head()
        head.config.save_pretrained(folder / "checkpoint")
        # Published heads have these names, and leave the embeddings to their model.
        weights = {n: w for n, w in head.model.state_dict().items() if "embed_tokens" not in n}
        save_file(weights, folder / "checkpoint" / "model.safetensors", {"format": "pt"})
        # The exporter's module names diffusers and einops, which this model never imports.
        unchecked = patch("transformers.dynamic_module_utils.check_imports", return_value=[])
        with warnings.catch_warnings(action="ignore"), unchecked:
            main_export(
                str(folder / "checkpoint"),
                folder / "ir",
                task="text-generation-with-past",
                library_name="transformers",
                trust_remote_code=True,  # the code is optimum-intel's own
            )

    return STORE.fetch("tiny", [SETTINGS, _made_with()], build, label="tiny EAGLE-3 head")
