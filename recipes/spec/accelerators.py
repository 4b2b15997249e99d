"""The kinds of accelerator, by vendor. Only NVIDIA's is the stack's own; the others follow their makers' manuals."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

NVIDIA, AMD, INTEL = "nvidia", "amd", "intel"
# Beside all that needs Transformer Engine, these reach NVIDIA's own libraries, tools or switches.
NVIDIA_ONLY = ("nccl_symmetric", "nccl_ub", "sharp", "nsys")
EMULATOR = "MEGARECIPES_EMULATOR"  # a variable that is set for every process on the emulated GPU


def is_emulated() -> bool:
    return EMULATOR in os.environ


@dataclass(frozen=True)
class Kind:
    platform: str
    listing: tuple[str, ...]  # prints the index, uuid, name and memory of this machine's devices, as CSV
    memory_unit: int  # in bytes
    # Variables that choose among the devices. Of each group the first that is set counts, within the groups before.
    visible: tuple[tuple[str, ...], ...]
    backend: str  # torch.distributed's name for its collectives
    variables: Mapping[str, str] = field(default_factory=dict)  # defaults for the workers
    names: Mapping[str, str] = field(default_factory=dict)  # devices of the table, by the start of the tool's name
    headings: tuple[str, ...] = ()  # of those four columns, where the tool chooses their order
    cannot_run: str | None = None  # why no plan can be launched on it


KINDS = {
    NVIDIA: Kind(
        "CUDA",
        ("nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"),
        2**20,
        (("CUDA_VISIBLE_DEVICES",),),
        "nccl",
    ),
    AMD: Kind(
        "ROCm",
        ("rocm-smi", "--showuniqueid", "--showproductname", "--showmeminfo", "vram", "--csv"),
        1,
        (("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
        "nccl",  # which a ROCm build of torch carries out with RCCL
        {"HSA_NO_SCRATCH_RECLAIM": "1"},
        headings=("device", "unique id", "card series", "vram total memory (b)"),
    ),
    INTEL: Kind(
        "Gaudi",
        ("hl-smi", "--query-aip=module_id,uuid,name,memory.total", "--format=csv,noheader,nounits"),
        2**20,
        (("HABANA_VISIBLE_MODULES",),),
        "hccl",
        {"PT_HPU_LAZY_MODE": "0"},
        {"HL-225": "gaudi2", "HL-325": "gaudi3", "HL-338": "gaudi3"},
        cannot_run="NeMo 2.7 and megatron-core 0.15 put every tensor on torch.cuda, and have no HPU device",
    ),
}
