"""Exports LFM2. The exporter's own support for it ends at an earlier release of transformers."""

from typing import Any

import torch
from optimum.exporters.openvino.model_configs import LFM2OpenVINOConfig
from optimum.exporters.openvino.model_patcher import OVDecoderModelPatcher, ov_causal_conv1d


def register() -> None:
    LFM2OpenVINOConfig.MAX_TRANSFORMERS_VERSION = None
    LFM2OpenVINOConfig._MODEL_PATCHER = _Patcher


class _Cache:
    """``tensors`` has each convolution's last inputs, and then each attention's keys and values."""

    def __init__(self, tensors: list[torch.Tensor], layer_types: list[str]) -> None:
        self.tensors = list(tensors)
        convolutions = [n for n, kind in enumerate(layer_types) if kind == "conv"]
        attentions = [n for n, kind in enumerate(layer_types) if kind != "conv"]
        self._places = {layer: place for place, layer in enumerate(convolutions)}
        self._places |= {layer: len(convolutions) + 2 * n for n, layer in enumerate(attentions)}

    def update(self, key: torch.Tensor, value: torch.Tensor, layer: int) -> list[torch.Tensor]:
        first = self._places[layer]
        for place, rows in enumerate((key, value), first):
            self.tensors[place] = torch.cat([self.tensors[place], rows], dim=2)
        return self.tensors[first : first + 2]

    def convolve(self, module: Any, hidden: torch.Tensor) -> torch.Tensor:
        place, weights = self._places[module.layer_idx], (module.conv.weight, module.conv.bias)
        before, after, inputs = module.in_proj(hidden).transpose(1, 2).chunk(3, dim=1)
        mixed, self.tensors[place] = ov_causal_conv1d(
            self.tensors[place], before * inputs, *weights
        )
        return module.out_proj((after * mixed).transpose(1, 2))


class _Patcher(OVDecoderModelPatcher):
    orig_forward: Any

    def __init__(self, config: Any, model: Any, model_kwargs: Any = None) -> None:
        super().__init__(config, model, model_kwargs)

        def forward(
            input_ids: torch.Tensor, attention_mask: torch.Tensor, cache_params: list[torch.Tensor]
        ) -> dict[str, Any]:
            cache, decoder = _Cache(cache_params, model.config.layer_types), model.model
            past, count = cache_params[-1].shape[2], input_ids.shape[1]
            positions = torch.arange(count) + past
            visible = torch.arange(past + count) <= positions[:, None]
            padded = torch.nn.functional.pad(attention_mask, (past, 0), value=1)
            visible = visible & padded[:, None, None, -(past + count) :].bool()
            mask = torch.where(visible, 0.0, torch.finfo(torch.float16).min)
            hidden = decoder.embed_tokens(input_ids)
            rope = decoder.rotary_emb(hidden, positions[None])
            for layer in decoder.layers:
                normed = layer.operator_norm(hidden)
                if layer.is_attention_layer:
                    hidden = hidden + layer.self_attn(normed, rope, mask, cache)[0]
                else:
                    hidden = hidden + cache.convolve(layer.conv, normed)
                hidden = hidden + layer.feed_forward(layer.ffn_norm(hidden))
            logits = model.lm_head(decoder.embedding_norm(hidden))
            return {"logits": logits, "present_key_values": cache.tensors}

        self.model_forward = self.orig_forward
        self.patched_forward = self.orig_forward = forward

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._model.forward = self.model_forward
