"""The likely reason why OpenVINO sees no NPU."""

import ctypes
import os
import platform
from pathlib import Path

_INTEL, _ACCELERATOR_CLASS = "0x8086", "0x1200"
_LIBRARIES = {
    "libze_loader.so.1": "Level Zero",
    "libze_intel_npu.so.1": "the NPU's user-mode driver",
}
_LINUX_DRIVER = "https://github.com/intel/linux-npu-driver"
_NO_HARDWARE = (
    "Intel's NPU comes with Core Ultra processors, and can be turned off in the firmware."
)


def likely_cause(root: Path = Path("/")) -> str:
    """``root`` is where Linux's /sys and /dev are."""
    system = platform.system()
    if system == "Windows":
        return (
            "The driver is probably missing or old. If Device Manager lists a neural processor, or "
            f"an unknown PCI device, install Intel's latest NPU driver. {_NO_HARDWARE}"
        )
    if system != "Linux":
        return f"Intel's NPU has drivers for Windows and Linux, and this is {system}."
    if "microsoft" in platform.release().lower():
        return "This is WSL, which cannot reach the NPU. Install and run under Windows itself."
    return _on_linux(root)


def _on_linux(root: Path) -> str:
    found = [device for device in root.glob("sys/bus/pci/devices/*") if _is_npu(device)]
    if not found:
        return f"The PCI bus has none. {_NO_HARDWARE} A virtual machine usually cannot see it."
    if not (found[0] / "driver").exists():
        return (
            "The kernel's intel_vpu driver has not taken the device. Run 'sudo modprobe intel_vpu' "
            "and read 'sudo dmesg'; it may need a newer kernel or its firmware."
        )
    nodes = sorted(root.glob("dev/accel/accel*"))
    if not nodes:
        return "There is no /dev/accel. Start a container with '--device /dev/accel'."
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return (
            f"You have no permission to use {nodes[0]}. Join its group, usually with "
            "'sudo usermod -aG render $USER', and log in again."
        )
    for library, name in _LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            return f"{library} cannot be loaded. Install {name}: see {_LINUX_DRIVER}"
    return f"The driver is installed, but may be too old for this OpenVINO: see {_LINUX_DRIVER}"


def _is_npu(device: Path) -> bool:
    vendor, kind = ((device / name).read_text(encoding="ascii") for name in ("vendor", "class"))
    return vendor.startswith(_INTEL) and kind.startswith(_ACCELERATOR_CLASS)
