"""What `megarecipes doctor` found at a site. It is remembered, so that dry runs refuse what the site cannot run."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from launchers.code import OVERLAY_MANIFEST
from launchers.examine import kernel_faults
from launchers.network import TCP, TCP_ADVICE
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.script import python_of
from recipes.api.recipe import Recipe
from recipes.checks.installed import Stack, stack_faults
from recipes.checks.toolchain import COMPILERS, faults_without
from recipes.files.atomic import write_json
from recipes.files.paths import cache_home
from recipes.spec.faults import Fault, plural
from recipes.spec.options import TE

VERSION = 2  # 1 had no `lacking` or `kernel`


@dataclass(frozen=True)
class Findings:
    date: str
    partition: str | None
    stack: Stack
    machine: str
    import_errors: dict[str, str]  # by what failed to load: "torch", "NeMo" or Transformer Engine's package
    programs: list[str]  # of those that a run may start: CC, CXX and nsys
    devices: list[str] | None  # those that torch finds on the node that has fewest; None for CPU ranks
    network: str | None  # that NCCL chose between nodes
    lacking: Sequence[str] = ()  # of the tools that build kernels, on any node
    kernel: str | None = None  # RAN, or why one could not be compiled and run; None if none was tried

    @classmethod
    def remembered(cls, cluster: Cluster, launch: Launch) -> "Findings | None":
        if not os.path.isdir(_folder()):
            return None
        try:
            stored: dict[str, Any] = json.loads(_file(cluster, launch).read_bytes())
            version, stack = stored.pop("version"), Stack(**stored.pop("stack"))
            return cls(stack=stack, **stored) if version in (1, VERSION) else None
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None  # the doctor writes it again

    def remember(self, cluster: Cluster, launch: Launch) -> None:
        file = _file(cluster, launch)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, {"version": VERSION, **asdict(self)})

    def faults_for(self, recipe: Recipe, cluster: Cluster) -> list[Fault]:
        """As `faults`, each with its source."""
        again = "; if the site has changed, run megarecipes doctor again"
        found = self.faults(recipe, cluster)
        return [replace(f, message=f"{f.message} (doctor, {self.date})", fix=f.fix + again) for f in found]

    def faults(self, recipe: Recipe, cluster: Cluster) -> list[Fault]:
        hardware, faults = recipe.hardware, stack_faults(recipe, self.stack)
        needed = ["torch", "NeMo", *([TE] if recipe.needing(TE) else [])]
        for name in [] if faults else filter(self.import_errors.get, needed):
            message = f"{self.stack.executable} cannot import {name}: {self.import_errors[name]}"
            faults.append(Fault("site", message, "use another image, or make its overlay again"))
        faults += self._toolchain_faults(recipe)
        if recipe.records.nsys and "nsys" not in self.programs:
            faults.append(Fault("nsys", "--nsys needs nsys, and the nodes have none", "--torch-profile"))
        if not hardware.is_cpu and cluster.partition == self.partition and self.devices == []:
            message = f"torch {self.stack.packages['torch']} finds no GPU on a node that Slurm gave GPUs"
            faults.append(Fault("site", message, "use an image whose CUDA suits the nodes' driver"))
        if recipe.communication.sharp and self._is_tcp(recipe, cluster):
            faults.append(Fault("site", "--sharp needs InfiniBand, and NCCL falls back on TCP", TCP_ADVICE))
        return faults

    def _toolchain_faults(self, recipe: Recipe) -> list[Fault]:
        """A node without a GPU has no driver either, which says nothing of those that have one."""
        lacking = {*self.lacking, *(COMPILERS.keys() - self.programs)} - (set() if self.devices else {"libcuda"})
        if faults := faults_without(recipe, lacking, "the nodes have"):
            return faults
        is_same_device = recipe.hardware.is_cpu == (self.devices is None)
        return kernel_faults(self.kernel) if recipe.kernels.compile and is_same_device else []

    def warnings(self, recipe: Recipe, cluster: Cluster) -> list[Fault]:
        message = f"NCCL will join the {plural(recipe.hardware.nodes, 'node')} over TCP (doctor, {self.date})"
        return [Fault("site", message, TCP_ADVICE)] if self._is_tcp(recipe, cluster) else []

    def _is_tcp(self, recipe: Recipe, cluster: Cluster) -> bool:
        between_gpus = recipe.hardware.nodes > 1 and not recipe.hardware.is_cpu
        return between_gpus and cluster.partition == self.partition and self.network == TCP


def _file(cluster: Cluster, launch: Launch) -> Path:
    """Findings hold for one Python, in one image or after one --setup, with one overlay, until either is rewritten."""
    import hashlib  # which loads OpenSSL; a dry run does without, until the doctor has been run

    files = [] if cluster.host else [cluster.container_image, launch.overlay and f"{launch.overlay}/{OVERLAY_MANIFEST}"]
    written = [os.stat(path).st_mtime for path in files if path and os.path.exists(path)]
    site = [cluster.host, cluster.container_image or cluster.setup, python_of(cluster, launch), launch.overlay, written]
    name = hashlib.sha256(json.dumps(site).encode()).hexdigest()[:16]
    return _folder() / f"{name}.json"


def _folder() -> Path:
    return cache_home() / "sites"
