"""The devices that can be named. Rates are their makers' nominal ones; users add their own devices in devices.yaml."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from recipes.spec.accelerators import AMD, INTEL, KINDS, NVIDIA
from recipes.spec.faults import Fault, RecipeError, did_you_mean, either, refusal, shown
from recipes.spec.options import accept, make_part, option, options_of
from recipes.spec.yaml import plain_key, read_yaml, user_folder

GB = 10**9
PRESET_GPU = "h100"  # the one that presets are laid out for
PCIE_GB_S = 64  # PCIe 5's


@dataclass(frozen=True)
class Device:
    memory_gb: float = option(0, "memory, in GB", most=100_000)
    tflops: float = option(0, "dense bf16 TFLOP/s")
    fp8_tflops: float | None = option(None, "dense FP8 TFLOP/s")
    capability: float | None = option(None, "CUDA's compute capability", most=100)
    link_gb_s: float = option(32, "GB/s that a device sends within its node; PCIe 4's by default")
    network_gb_s: float = option(25, "GB/s that a device sends to other nodes")
    per_node: int = option(8, "devices in a node", most=1024)
    rack_nodes: int | None = option(None, "nodes in one NVLink domain, where NVLink leaves the node", most=1024)
    vendor: str = option(NVIDIA, "its maker", choices=tuple(KINDS))
    nvlink_gpus: int | None = option(None, "devices that NVLink joins: 1 for none; the node's when unset", most=1024)
    memory_gb_s: float = option(1000, "GB/s that its memory reads and writes")
    host_gb_s: float = option(32, "GB/s that it copies to or from the host; PCIe 4's by default")

    @property
    def has_nvlink(self) -> bool:
        return self.link_gb_s > PCIE_GB_S

    @property
    def is_hopper_or_later(self) -> bool:
        """Of the data centre: the desktop's Blackwell, 12.0, is built like the cards before Hopper."""
        return 9 <= (self.capability or 0) < 12

    @property
    def can_multicast(self) -> bool:
        return self.has_nvlink and (self.capability or 0) >= 9


def in_gb(mib: int) -> float:
    """A device's memory, from the MiB that nvidia-smi or its like reports."""
    return round(mib * 2**20 / GB, 1)


BUILT_IN = {
    "a100": Device(in_gb(81_920), 312, None, 8.0, 300, 25, memory_gb_s=2039),
    "h100": Device(in_gb(81_559), 989, 1979, 9.0, 450, 50, memory_gb_s=3350, host_gb_s=64),
    "h200": Device(in_gb(143_771), 989, 1979, 9.0, 450, 50, memory_gb_s=4800, host_gb_s=64),
    "b200": Device(in_gb(183_359), 2250, 4500, 10.0, 900, 50, memory_gb_s=7700, host_gb_s=64),
    "gb200": Device(
        in_gb(189_471), 2450, 4900, 10.0, 900, 50, per_node=4, rack_nodes=18, memory_gb_s=8000, host_gb_s=225
    ),
    "gb300": Device(
        in_gb(284_208), 2450, 4900, 10.3, 900, 100, per_node=4, rack_nodes=18, memory_gb_s=8000, host_gb_s=225
    ),
    "gh200": Device(in_gb(97_871), 989, 1979, 9.0, 450, 50, per_node=1, memory_gb_s=4000, host_gb_s=450),
    "a100-40gb": Device(in_gb(40_960), 312, None, 8.0, 300, 25, memory_gb_s=1555),
    # These are cards on PCIe. A bridge can join the H100s in pairs.
    "h100-pcie": Device(in_gb(81_559), 756, 1513, 9.0, 64, nvlink_gpus=2, memory_gb_s=2000, host_gb_s=64),
    "h100-nvl": Device(in_gb(95_830), 835, 1670, 9.0, 64, nvlink_gpus=2, memory_gb_s=3900, host_gb_s=64),
    "a10": Device(in_gb(23_028), 125, None, 8.6, nvlink_gpus=1, memory_gb_s=600),
    "l4": Device(in_gb(23_034), 121, 242, 8.9, nvlink_gpus=1, memory_gb_s=300),
    "l40s": Device(in_gb(46_068), 362, 733, 8.9, nvlink_gpus=1, memory_gb_s=864),
    "rtx-6000-ada": Device(in_gb(49_140), 364, 728, 8.9, nvlink_gpus=1, memory_gb_s=960),
    "rtx-pro-6000": Device(in_gb(97_887), 503, 1007, 12.0, 64, nvlink_gpus=1, memory_gb_s=1792, host_gb_s=64),
    # GeForce cards halve their rates when they sum in fp32, as training does.
    "rtx-4090": Device(in_gb(24_564), 165, 330, 8.9, nvlink_gpus=1, memory_gb_s=1008),
    "rtx-5090": Device(in_gb(32_607), 209, 419, 12.0, 64, nvlink_gpus=1, memory_gb_s=1792, host_gb_s=64),
    "mi300x": Device(in_gb(196_592), 1300, 2610, None, 448, 50, vendor=AMD, memory_gb_s=5300, host_gb_s=64),
    "gaudi2": Device(in_gb(98_304), 432, 865, None, 262, 37, vendor=INTEL, memory_gb_s=2460),
    "gaudi3": Device(in_gb(131_072), 1677, 1677, None, 525, 75, vendor=INTEL, memory_gb_s=3700, host_gb_s=64),
}
REQUIRED = ("memory_gb", "tflops")


def devices() -> Mapping[str, Device]:
    return _with_those_in(user_folder())


def vendor_of(gpu: str) -> str:
    """The device's maker. One that is not in the table is taken for NVIDIA's."""
    return devices()[gpu].vendor if gpu in devices() else NVIDIA


def describes(name: str, text: str) -> bool:
    """Whether a driver's or a site's name for a device has every word of `name`: RTX_4090 and rtx4090 have rtx-4090."""
    return set(_words(name)) <= set(_words(text))


def device_in(text: str) -> str | None:
    """The device of the table that says most about this name: h100-nvl for NVIDIA H100 NVL."""
    return max((name for name in devices() if describes(name, text)), key=len, default=None)


def _words(text: str) -> list[str]:
    return re.findall(r"rtx|[a-z0-9]+", text.lower())


@cache
def _with_those_in(folder: str) -> Mapping[str, Device]:
    path = Path(folder, "devices.yaml")
    listed = read_yaml(path) if os.path.isfile(path) else {}
    return BUILT_IN | {gpu_name(name): _device(path, name, entry) for name, entry in listed.items()}


def _device(path: Path, name: str, entry: Any) -> Device:
    """Read an entry of devices.yaml. One that has a built-in name, or is `like` one, gives only what differs."""
    if not isinstance(entry, dict):
        raise refusal("device", f"{path}: {name} has no figures", f"write `{name}: {{memory_gb: 48, tflops: 362}}`")
    known = {each.name: each for each in options_of(Device)}
    typed = {plain_key(key): value for key, value in entry.items()}
    like = str(typed.pop("like", None) or name).strip().lower()
    if not (base := BUILT_IN.get(like)) and like != name.strip().lower():
        fix = did_you_mean(like, BUILT_IN, f"name {either(BUILT_IN)}")
        raise refusal("device", f"{path}: {name} is like {shown(like)}, which is not built in", fix)
    parsed = {key: known[key].parse(v) if key in known and isinstance(v, str) else v for key, v in typed.items()}
    values, faults = accept(known, parsed, "a device")
    faults += [Fault("", f"{key} is missing", f"add {key}") for key in REQUIRED if not base and not typed.get(key)]
    if faults:
        raise RecipeError([Fault("device", f"{path}, {name}: {fault.message}", fault.fix) for fault in faults])
    return make_part(Device, (vars(base) if base else {}) | values)


def size(count: float) -> str:
    """Bytes in the decimal units that GPUs are sold in."""
    return f"{count / GB:,.1f} GB" if count >= GB else f"{count / 10**6:,.1f} MB"


def gpu_name(text: str) -> str:
    """A GPU's name as the table has it: `NVIDIA GeForce RTX 4090` and `rtx4090` are rtx-4090."""
    words = re.sub(r"^(nvidia[\s_-]+)?(geforce[\s_-]+)?", "", text.strip().lower())
    return re.sub(r"^rtx(?=\d|pro)", "rtx-", re.sub(r"\s+|(?<=^rtx)_", "-", words))
