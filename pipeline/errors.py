"""Errors that a user can cause. Commands print them as one message, without a traceback."""


class PipelineError(Exception):
    """Base of every error whose message tells the user what to do."""


class InvalidInput(PipelineError, ValueError):
    """An option, prompt, schema or file that cannot be used as it is."""


class ContextOverflow(PipelineError):
    """The prompt has more tokens than the context holds."""

    def __init__(self, prompt_tokens: int, max_context: int, index: int | None = None) -> None:
        super().__init__(prompt_tokens, max_context, index)
        self._which = "The prompt" if index is None else f"prompts[{index}]"
        self.prompt_tokens = prompt_tokens
        self.max_context = max_context

    def __str__(self) -> str:
        return (
            f"{self._which} has {self.prompt_tokens:,} tokens, but the context holds "
            f"{self.max_context:,}. Shorten it, or raise max_context if the model allows."
        )


class ModelUnavailable(PipelineError):
    """The model cannot be found, downloaded or exported."""


class UnsupportedModel(PipelineError):
    """The model has a part that would not be computed correctly."""


class DeviceUnavailable(PipelineError):
    """The device is missing, cannot compile the model, or computes it wrongly."""


class MissingExtra(PipelineError):
    """A feature needs packages that are not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)
        self.feature = feature
        self.extra = extra

    def __str__(self) -> str:
        return (
            f"{self.feature} needs the '{self.extra}' extra. "
            f'In the project folder, run: pip install ".[{self.extra}]"'
        )


class StorageError(PipelineError):
    """A file or the cache folder cannot be read or written."""


class NumericalError(PipelineError):
    """The model produced values that are not finite."""

    def __str__(self) -> str:
        return (
            "The model produced values that are not finite. Its weights may be damaged, or "
            "overflow on this device. Try other weights or another device."
        )


class PipelineBusy(PipelineError):
    """A callback has used the pipeline that called it."""


class Cancelled(PipelineError):
    """The caller's ``cancel`` event was set before the reply was complete."""
