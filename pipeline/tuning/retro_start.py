"""Starting weights with which RETRO's layers already copy from the neighbours.

From random ones, learning that takes more text than a laptop gets through. So a neighbour's token
has its own embedding, and that of the token before it, as its key. A query predicts the same two
from the model's state. The value is the token itself, which the output layer then favours.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.graph.retro import EPSILON
from pipeline.tuning.retro_network import RetroNetwork, after_attention

_RIDGE = 0.05  # regularises the regression for the queries, whose features have unit variance
_SHARPNESS = 2.0  # of the queries
_BOOST = 0.7  # in the logit of a token that all heads of a layer attend to
_SMALL = 0.1  # scales torch's initial weights on the paths that do not copy


@torch.no_grad()
def start_as_copier(network: RetroNetwork, model: Any, windows: list[Tensor]) -> None:
    """``windows`` are token ids from the documents."""
    shape, size = network.shape, network.shape.head_size
    own = shape.width - size  # channels for a token's embedding; the rest are the previous token's
    rows = model.get_output_embeddings().weight
    centred = rows - rows.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(rows))
    whitening = axes[:, -own:] / variances[-own:].sqrt() @ torch.linalg.qr(torch.randn(own, own)).Q
    codes = functional.normalize(centred @ whitening) * own**0.5
    network.embeddings[:-1, :own] = codes

    for module in network.modules():
        if isinstance(module, nn.Linear):
            module.bias.zero_()
    for layer in network.encoder:
        for module in filter(
            None, [layer.attention.output, layer.cross and layer.cross.output, layer.down]
        ):
            module.weight *= _SMALL
    first = network.encoder[0].attention  # whose first head looks one token back
    first.query.weight[:size] *= _SMALL
    first.value.weight[:size] = torch.eye(size, shape.width)
    first.output.weight[own:, :size] = torch.eye(size)

    head, channel = torch.arange(shape.width) // size, torch.arange(shape.width) % size
    is_previous = channel < size // 2
    in_key = torch.where(
        is_previous,
        (head * size // 2 + channel) % size,
        (head * size // 2 + channel + size // 2) % own,
    )
    in_value = torch.arange(shape.width) % own
    streams, final_size = _sample(model, shape.layers, windows)
    now, following = (
        torch.cat([each[part] for each in windows]) for part in (slice(1, -1), slice(2, None))
    )
    targets = torch.where(is_previous, codes[now][:, in_key], codes[following][:, in_key])
    to_logits = whitening[:, in_value] / model.model.norm.weight.abs().clamp(min=0.1)[:, None]
    to_logits *= model.model.norm.weight.sign()[:, None] * _BOOST * final_size / shape.width

    for layer, stream in zip(network.decoder, streams, strict=True):
        mean, spread = stream.mean(0), stream.std(0) + 1e-3
        layer.norm.weight[:], layer.norm.bias[:] = 1 / spread, -mean / spread
        features = (stream - mean) / spread
        covariance = features.T @ features / len(features) + _RIDGE * torch.eye(len(mean))
        query = torch.linalg.solve(covariance, features.T @ targets / len(features))
        attention, identity = layer.attention, torch.eye(shape.width)
        attention.query.weight[:] = _SHARPNESS * query.T
        attention.key.weight[:] = identity[in_key + own * is_previous]
        attention.value.weight[:] = identity[in_value]
        layer.unit[:] = to_logits.norm(dim=1) + 1e-12
        attention.output.weight[:] = to_logits / layer.unit[:, None]


def _sample(
    model: Any, layers: tuple[int, ...], windows: list[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """The standardised states at each of ``layers``, and the median RMS of the final state.

    A text's first token is left out, because its state is unlike any other.
    """
    streams: list[list[Tensor]] = [[] for _ in layers]
    sizes: list[Tensor] = []

    def record(index: int, stream: Tensor) -> float:
        streams[index].append(functional.layer_norm(stream[0, 1:-1], stream.shape[2:], eps=EPSILON))
        return 0

    hook = model.model.norm.register_forward_pre_hook(
        lambda _, given: sizes.append(given[0][0].square().mean(1).sqrt())
    )
    with hook, after_attention(model, layers, record):
        for window in windows:
            model.model(window[None], use_cache=False)
    return list(map(torch.cat, streams)), torch.cat(sizes).median()
