"""The API layer. ``pipeline`` exports its public names; these are for the commands alone."""

from pipeline.api.disk_cache import DiskCache
from pipeline.api.machine import describe_machine
from pipeline.api.many import AT_ONCE
from pipeline.config import CACHE_TYPES, check_environment
from pipeline.decoding.options import Options
from pipeline.device.memory import Memory
from pipeline.device.self_check import LOGIT_TOLERANCE, ROW_TOLERANCE
from pipeline.engine.copies import Copy, recording_copies
from pipeline.retrieval.embedder import unit_length
from pipeline.sources import WEIGHT_FORMATS
from pipeline.sources.inventory import StoredModel
from pipeline.sources.recommended import RECOMMENDED
from pipeline.text.tokenizer import MAX_CHARACTERS

__all__ = [
    "AT_ONCE",
    "CACHE_TYPES",
    "LOGIT_TOLERANCE",
    "MAX_CHARACTERS",
    "RECOMMENDED",
    "ROW_TOLERANCE",
    "WEIGHT_FORMATS",
    "Copy",
    "DiskCache",
    "Memory",
    "Options",
    "StoredModel",
    "check_environment",
    "describe_machine",
    "recording_copies",
    "unit_length",
]
