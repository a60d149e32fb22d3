"""Imports OpenVINO without the usage event that its converter sends on import.

The converter keeps its own silent stub if the sender cannot be imported at that moment, so the
sender is hidden only for the length of the import.
"""

import importlib
import sys

_SENDER = "openvino_telemetry"


def _import_silently() -> None:
    sender = sys.modules.get(_SENDER)
    was_listed = _SENDER in sys.modules
    sys.modules[_SENDER] = None  # type: ignore[assignment]
    try:
        importlib.import_module("openvino")
    finally:
        if was_listed:
            sys.modules[_SENDER] = sender  # type: ignore[assignment]
        else:
            del sys.modules[_SENDER]


_import_silently()
