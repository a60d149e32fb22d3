"""Refusals. Each is raised before any byte is written."""


class CopyRefused(ValueError):
    """The tensors or the range do not describe a valid copy."""


class StalePlan(CopyRefused):
    """An ``openvino.Tensor`` was reshaped or reallocated after its layout was read."""
