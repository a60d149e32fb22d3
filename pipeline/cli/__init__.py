"""What every command shares."""

from pipeline.cli.console import printable, run_command
from pipeline.cli.model import DEFAULT_MODEL, add_model_arguments, open_pipeline

__all__ = ["DEFAULT_MODEL", "add_model_arguments", "open_pipeline", "printable", "run_command"]
