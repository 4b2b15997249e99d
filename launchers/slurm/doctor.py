"""The short job that examines a site, and what its ranks' reports add up to."""

import contextlib
import json
import os
import time
from dataclasses import dataclass, replace
from typing import Any

from launchers.examine import RAN, REPORTS
from launchers.overlay.folder import Overlay
from launchers.run_folder import RunFolder
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster, minutes
from launchers.slurm.findings import Findings
from launchers.slurm.job import Job, submit
from launchers.slurm.mounts import hub_cache, input_paths
from launchers.slurm.preflight import cluster_faults, nodes_of, partitions_for, within_nodes
from launchers.slurm.script import sbatch_script
from recipes.api.recipe import Recipe
from recipes.checks.installed import Stack
from recipes.spec.faults import Fault, RecipeError, some

PROGRAM = "launchers.examine"
MINUTES = 10
MOST_NODES = 2


def submit_examination(recipe: Recipe, cluster: Cluster, launch: Launch) -> Job:
    """Submit it with the image, mounts and variables that the recipe's own job would have."""
    everywhere = nodes_of(cluster)
    nodes = [node for node in everywhere if node.partition in partitions_for(cluster, everywhere)]
    count = min(MOST_NODES, len(nodes) or 1, recipe.hardware.nodes if recipe.was_given("num_gpus") else MOST_NODES)
    hardware = replace(recipe.hardware, num_gpus=count * recipe.hardware.gpus_per_node)
    small = replace(recipe, hardware=hardware, saving=replace(recipe.saving, save=False))
    limit = min([MINUTES, *filter(None, (minutes(node.time_limit) for node in nodes))])
    cluster = replace(within_nodes(small, cluster), time_limit=f"{limit:.0f}", job_name=cluster.job_name or "doctor")
    if cache := hub_cache(recipe, cluster):
        with contextlib.suppress(OSError):  # a container does not start if a mount is missing
            os.makedirs(cache, exist_ok=True)
    script = sbatch_script(small, cluster, launch, PROGRAM)
    if faults := cluster_faults(small, cluster, launch, script):
        raise RecipeError(faults)
    paths = [*input_paths(recipe), *filter(None, [launch.overlay, cache, recipe.records.memory_profile_dir])]
    return submit(RunFolder.for_checked(small, launch.log_dir, {"program": PROGRAM, "paths": paths}), cluster, script)


@dataclass(frozen=True)
class Examination:
    ranks: int
    reports: list[dict[str, Any]]  # of the ranks that wrote one, in their order

    @classmethod
    def of(cls, folder: RunFolder) -> "Examination":
        ranks = folder.recipe().hardware.num_gpus
        files = [folder.path / REPORTS.format(rank) for rank in range(ranks)]
        return cls(ranks, [json.loads(file.read_bytes()) for file in files if file.exists()])

    @property
    def paths(self) -> dict[str, dict[str, str]]:
        """The access to each path, by node."""
        return {path: {each["node"]: each["paths"][path] for each in self.reports} for path in self.reports[0]["paths"]}

    def findings(self, cluster: Cluster) -> Findings:
        first, nodes = self.reports[0], {each["node"] for each in self.reports}
        return Findings(
            date=time.strftime("%Y-%m-%d"),
            partition=cluster.partition,
            stack=Stack(**first["stack"]),
            machine=first["machine"],
            import_errors={name: error for each in self.reports for name, error in each["import_errors"].items()},
            programs=[name for name in first["programs"] if all(name in each["programs"] for each in self.reports)],
            devices=min(
                (each["devices"] for each in self.reports if each.get("devices") is not None), key=len, default=None
            ),
            network=first.get("network") if len(nodes) > 1 else None,
            lacking=sorted({name for each in self.reports for name in each["lacking"]}),
            kernel=min((each["kernel"] for each in self.reports if "kernel" in each), key=RAN.__eq__, default=None),
        )

    def faults(self, recipe: Recipe, cluster: Cluster, launch: Launch) -> list[Fault]:
        """The site's faults for the recipe: those that are remembered, and those of this job's paths and nodes."""
        findings, faults = self.findings(cluster), list[Fault]()
        if launch.overlay and not cluster.host:
            faults += Overlay.open(launch.overlay).mismatches(findings.stack, findings.machine)
        faults += findings.faults(recipe, cluster)
        for path, by_node in self.paths.items():
            is_output = path in (".", recipe.records.memory_profile_dir)
            enough = ("writable",) if is_output else ("writable", "readable")
            if nodes := [node for node, access in by_node.items() if access not in enough]:
                message = f"{some(nodes)} cannot {'write to' if is_output else 'read'} {path}"
                faults.append(Fault("paths", message, "put it on a file system that the nodes share, or add --mounts"))
        if len({json.dumps(each["stack"]) for each in self.reports}) > 1:
            faults.append(Fault("site", "the nodes have different packages", "use an image, or a shared Python"))
        errors = [each["all_reduce_error"] for each in self.reports if "all_reduce_error" in each]
        if errors or not (faults or sum("finished" in each for each in self.reports) == self.ranks):
            message = f"the ranks could not all reduce a tensor: {[*errors, 'some did not finish'][0]}"
            faults.append(Fault("site", message, "see their logs; NCCL_SOCKET_IFNAME may have to name an interface"))
        return faults
