"""Errors that a user can cause. Commands print them as one message, without a traceback."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

DISTRIBUTION = "static-llm-pipeline"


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
        return f"{self.feature} needs the '{self.extra}' extra. Run: {_install_command(self.extra)}"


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


def _install_command(extra: str) -> str:
    """The shell command that installs an extra.

    It names the extra's packages and not this one, because a package index may hold someone else's
    package under our name.
    """
    from importlib.metadata import PackageNotFoundError, requires

    wanted = f'".[{extra}]"'  # for a clone that was never installed
    with suppress(PackageNotFoundError):
        listed = (each.partition(";") for each in requires(DISTRIBUTION) or ())
        wanted = " ".join(f'"{name}"' for name, _, marker in listed if f'"{extra}"' in marker)
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return f"pipx inject {Path(sys.prefix).name} {wanted}"
    if find_spec("pip"):
        return f"{python} -m pip install {wanted}"
    return f"uv pip install --python {python} {wanted}"
