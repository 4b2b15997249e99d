"""The accelerators of this machine, found without loading their libraries, and whether a recipe can run on them."""

import csv
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recipes.api.recipe import Recipe
from recipes.datasets.summary import summary_of
from recipes.estimate import checkpoint_bytes
from recipes.estimate.host import BARE_RANK, moved_bytes
from recipes.files.paths import absolute
from recipes.spec.accelerators import AMD, KINDS, Kind
from recipes.spec.devices import GB, describes, device_in, size, vendor_of
from recipes.spec.faults import Fault, Fix, plural
from recipes.spec.features.hardware import other_vendor
from recipes.spec.features.saving import ROTATED
from recipes.spec.fixes import drop, use
from recipes.spec.plan import DETECTED


@dataclass(frozen=True)
class LocalGpu:
    vendor: str
    index: str
    uuid: str
    name: str
    memory_gb: float | None

    @property
    def kind(self) -> str:
        """Its name in the table of GPUs, or else the driver's name for it."""
        known = (name for start, name in KINDS[self.vendor].names.items() if self.name.startswith(start))
        return next(known, None) or device_in(self.name) or "-".join(re.findall(r"[a-z0-9]+", self.name.lower()))

    def is_a(self, gpu: str) -> bool:
        """Whether a plan for `gpu` is meant for it. An H100 NVL is an h100 too."""
        return gpu == self.kind or describes(gpu, self.name)


@cache
def local_gpus() -> tuple[LocalGpu, ...]:
    """The devices that a worker would see: those of the first vendor whose tool lists any."""
    for vendor, kind in KINDS.items():
        choices = [next((os.environ[name] for name in group if name in os.environ), None) for group in kind.visible]
        gpus = [] if "" in choices else _listed(vendor, kind)
        for choice in filter(None, choices):
            gpus = _chosen(gpus, choice)
        if gpus:
            return tuple(gpus)
    return ()


def _listed(vendor: str, kind: Kind) -> list[LocalGpu]:
    if not shutil.which(kind.listing[0]):
        return []
    try:
        listing = subprocess.run(kind.listing, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []  # the tool is there, and a driver is not
    rows = [row for row in csv.reader(listing.splitlines(), skipinitialspace=True) if len(row) >= 4]
    if kind.headings and rows:
        named = (dict(zip(map(str.lower, rows[0]), row, strict=False)) for row in rows[1:])
        rows = [[row.get(heading, "") for heading in kind.headings] for row in named]
    gpus = []
    for index, uuid, name, memory, *_ in rows:
        count = memory.partition(" ")[0]
        memory_gb = round(int(count) * kind.memory_unit / GB, 1) if count.isdigit() else None
        gpus.append(LocalGpu(vendor, index.removeprefix("card"), uuid.replace("0x", "GPU-"), name, memory_gb))
    return gpus


def _chosen(gpus: list[LocalGpu], visible: str) -> list[LocalGpu]:
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        match = [gpu for gpu in gpus if entry == gpu.index or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))]
        if not match:
            break  # the runtime stops at the first entry that it does not know
        chosen += match[:1]
    return [replace(gpu, index=str(place)) for place, gpu in enumerate(chosen)]


def detected_options(given: dict[str, Any]) -> dict[str, Any]:
    """The hardware options that describe this machine; none if it has no GPU, or `given` names another kind."""
    gpus = local_gpus()
    if not gpus or not gpus[0].is_a(given.get("gpu", gpus[0].kind)):
        return {}
    found = {"gpu": gpus[0].kind, "gpu_memory_gb": gpus[0].memory_gb}
    if "num_gpus" not in given:
        return found | {"num_gpus": len(gpus), "gpus_per_node": len(gpus)}
    return found | ({"gpus_per_node": given["num_gpus"]} if given["num_gpus"] <= len(gpus) else {})


def machine_faults(recipe: Recipe) -> list[Fault]:
    """What stops this machine from running a recipe that may be sound elsewhere."""
    hardware = recipe.hardware
    if hardware.nodes > 1 and (hardware.is_cpu or hardware.num_gpus <= len(local_gpus())):
        message = f"a local run has one node, and {hardware} at {hardware.gpus_per_node} a node make {hardware.nodes}"
        return [Fault("machine", message, use(gpus_per_node=hardware.num_gpus))]
    if hardware.is_cpu:
        return []
    gpus = local_gpus()
    if len(gpus) < hardware.num_gpus:
        fix = (
            use(num_gpus=len(gpus)) | use(rehearse=True)
            if gpus
            else use(rehearse=True) | "--launcher slurm, to submit it"
        )
        return [Fault("machine", f"the plan takes {hardware}, and this machine has {plural(len(gpus), 'GPU')}", fix)]
    if not gpus[0].is_a(hardware.gpu):
        return [Fault("machine", f"the plan takes {hardware}, and this machine has {gpus[0].name}", drop("gpu"))]
    if vendor_of(hardware.gpu) != gpus[0].vendor:
        advice = f"list {hardware.gpu} in devices.yaml, with `vendor: {gpus[0].vendor}`"
        return [Fault("machine", f"{gpus[0].name} is not in the table of devices", advice)]
    return host_faults(recipe, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def host_faults(recipe: Recipe, memory: int) -> list[Fault]:
    """A fault if the host's `memory` cannot hold what the plan keeps there. It is pinned, and cannot be paged out."""
    moved, ranks = moved_bytes(recipe), recipe.hardware.gpus_per_node
    if not moved or moved + ranks * BARE_RANK <= memory:
        return []
    needs = f"{size(moved)} (moved off the GPUs) + {size(ranks * BARE_RANK)} (programs)"
    message = f"the plan needs {needs} of host memory, and this machine has {size(memory)}"
    if recipe.tuning.finetune == "lora":
        fix = use(quantize="nf4") if recipe.tuning.quantize != "nf4" else Fix("")
    else:
        fix = use(optimizer="adamw8bit") | use(finetune="lora")
    return [Fault("host-memory", message, fix | "a machine with more memory")]


def idle_gpus(recipe: Recipe) -> list[Fault]:
    """A warning if the layout, and no --num-gpus, leaves some of this machine's GPUs unused."""
    used = recipe.hardware.num_gpus
    if recipe.origin("num_gpus") != DETECTED or used >= len(local_gpus()):
        return []
    message = f"this layout can use {used} of the {len(local_gpus())} GPUs here"
    return [Fault("idle-gpus", message, f"parallel sizes whose product divides {len(local_gpus())}")]


def launch_faults(recipe: Recipe) -> list[Fault]:
    """The faults that stop any machine from running the plan."""
    if not KINDS[vendor_of(recipe.hardware.gpu)].cannot_run:
        return []
    return [Fault.of("other-vendor", finding) for finding in other_vendor(recipe)]


def build_faults(recipe: Recipe) -> list[Fault]:
    """A fault if this Python's torch is not built for the plan's devices.

    torch's version file is read, and not imported.
    """
    if vendor_of(recipe.hardware.gpu) != AMD or not (torch := find_spec("torch")):
        return []
    if re.search(r"^hip\b.*= *['\"]", Path(str(torch.origin)).with_name("version.py").read_text(), re.MULTILINE):
        return []
    message = f"{recipe.hardware.gpu} needs a ROCm build of torch, and {Path(str(torch.origin)).parent} is not one"
    return [Fault("other-vendor", message, "install torch for ROCm, or give Slurm a --container-image that has it")]


def disk_faults(recipe: Recipe, log_dir: str, free: int | None = None) -> list[Fault]:
    """A fault if what the run writes exceeds the bytes that are `free`, by default in this machine's `log_dir`."""
    saving, samples = recipe.saving, summary_of(recipe.data).samples or 0
    features = samples * recipe.architecture.sample_bytes(recipe.data) if recipe.settings.get("encode_once") else 0
    if not (saving.save or features):
        return []
    count, each = _most_checkpoints(recipe) if saving.save else 0, checkpoint_bytes(recipe)
    if free is None:
        folder = absolute(log_dir)
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free
    if features > free:
        message = f"the features of --encode-once take up to {size(features)}, and {log_dir} has {size(free)} free"
        return [Fault("disk", message, "another --log-dir, with more room")]
    if count * each <= (free := free - features):
        return []
    message = (
        f"{plural(count, 'checkpoint')} of {size(each)} take {size(count * each)}, and {log_dir} has {size(free)} free"
    )
    if (kept := free // each - 1 - saving.keep_best) > 0:
        return [Fault("disk", message, use(keep_last=kept) | "another --log-dir")]
    once = "--save-every N with N of --max-steps, to save only at the end; or " if each <= free else ""
    return [Fault("disk", message, f"{once}another --log-dir, with more room")]


def _most_checkpoints(recipe: Recipe) -> int:
    """How many are on the disk at once. A new one is written before an old one goes."""
    saving = recipe.saving
    last = saving.stop_after or recipe.training.max_steps
    asked = -(-last // (saving.save_every or last))
    saves = last if saving.save_minutes or saving.keep_best else asked
    kept = saving.keep_last or ROTATED + (asked if saving.save_every else 0)
    return min(saves, kept + saving.keep_best + 1)
