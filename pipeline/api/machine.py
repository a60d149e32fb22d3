"""The software and the devices that a pipeline would run on, as JSON data."""

import platform
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import openvino as ov
import psutil

from pipeline.core import CORE
from pipeline.device.memory import Memory
from pipeline.device.npu import find_npu


def describe_machine() -> dict[str, Any]:
    npu, battery = find_npu(), None
    with suppress(OSError):  # a container may hide it
        battery = psutil.sensors_battery()
    return {
        "system": platform.platform(),
        "memory_bytes": Memory.now().total,
        "cores": {"physical": psutil.cpu_count(logical=False), "logical": psutil.cpu_count()},
        "cpu_capabilities": CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES"),
        "on_battery": battery and battery.power_plugged is False,
        "versions": {"python": platform.python_version(), "openvino": ov.get_version()},
        "devices": {
            device: CORE.get_property(device, "FULL_DEVICE_NAME").strip()
            for device in CORE.available_devices
        },
        "npu": asdict(npu) if npu else None,
    }
