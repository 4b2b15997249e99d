"""What only the cluster knows, asked before a job is submitted."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from shutil import which

from launchers.code import OVERLAY_MANIFEST
from launchers.machine import disk_faults
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster, minutes
from launchers.slurm.login import NOT_FOUND, UNREACHABLE, Login, complaint
from launchers.slurm.mounts import input_paths
from launchers.slurm.script import cpus_per_task
from recipes.api.recipe import Recipe
from recipes.estimate.host import LEAST_GPU_CORES, cores_per_rank, node_bytes
from recipes.spec.devices import device_in
from recipes.spec.faults import Fault, RecipeError, did_you_mean, either, plural, refusal, some
from recipes.spec.fixes import drop

MOST_MEMORY = 0.9  # of a node; sites keep some back from jobs


@dataclass(frozen=True)
class Node:
    partition: str
    is_default: bool
    gres: str
    cpus: int
    time_limit: str
    memory_mib: str = ""

    @property
    def gpus(self) -> int:
        return sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)", self.gres)))


def nodes_of(cluster: Cluster) -> list[Node]:
    """Each node in each of its partitions, hidden ones too. Raises RecipeError if Slurm does not answer."""
    if cluster.host and (absent := [tool for tool in ("ssh", "rsync") if not which(tool)]):
        raise refusal("ssh", f"--host needs {' and '.join(absent)} on this machine", "install them")
    listing = cluster.login.run("sinfo", "--all", "--noheader", "--Node", "--format=%P|%G|%c|%l|%m")
    if listing.returncode:
        raise RecipeError([_unreachable(cluster, listing.returncode, complaint(listing))])
    rows = [row for line in listing.stdout.splitlines() if len(row := line.split("|")) in (4, 5)]
    return [Node(name.rstrip("*"), "*" in name, gres, int(cpus.rstrip("+")), *rest) for name, gres, cpus, *rest in rows]


def partitions_for(cluster: Cluster, nodes: list[Node]) -> list[str]:
    return cluster.partition.split(",") if cluster.partition else sorted({n.partition for n in nodes if n.is_default})


def within_nodes(recipe: Recipe, cluster: Cluster) -> Cluster:
    """The settings, with no more cores and memory by default than the nodes have."""
    try:
        everywhere = nodes_of(cluster)
    except RecipeError:
        return cluster  # `cluster_faults` says why
    if not (nodes := [node for node in everywhere if node.partition in partitions_for(cluster, everywhere)]):
        return cluster
    cores = max(node.cpus for node in nodes) // recipe.hardware.gpus_per_node
    if not cluster.cpus_per_task and (1 if recipe.hardware.is_cpu else LEAST_GPU_CORES) <= cores < cores_per_rank(
        recipe
    ):
        cluster = replace(cluster, cpus_per_task=cores)
    sizes = [int(node.memory_mib) * 2**20 for node in nodes if node.memory_mib.isdigit()]
    if sizes and not cluster.sets_memory and node_bytes(recipe) > MOST_MEMORY * max(sizes):
        cluster = replace(cluster, sbatch=(*cluster.sbatch, "mem=0"))  # all that a node has
    return cluster


def cluster_faults(recipe: Recipe, cluster: Cluster, launch: Launch, script: str) -> list[Fault]:
    login = cluster.login
    try:
        faults = list(_partition_faults(recipe, cluster, nodes_of(cluster)))
    except RecipeError as error:
        return list(error.faults)
    if not faults:  # or sbatch would say the same, less clearly
        faults += _test_submission(login, cluster, script)
        faults += _closed_partition(login, cluster)
    faults += [*_tool_faults(login, cluster), *_path_faults(login, recipe, cluster, launch)]
    return faults + (_remote_disk_faults(recipe, cluster) if cluster.host and recipe.saving.save else [])


def _unreachable(cluster: Cluster, status: int, why: str) -> Fault:
    if cluster.host and status == UNREACHABLE:
        fix = (
            f"make `ssh {cluster.host}` work without a prompt: accept its host key, and give --identity or use an agent"
        )
        return Fault("ssh", f"cannot log in to {cluster.host}: {why}", fix)
    if status == NOT_FOUND:
        return Fault(
            "cluster", f"{cluster.host or 'this machine'} has no sinfo", "submit from a login node, or give --host"
        )
    return Fault("cluster", f"Slurm does not answer: {why}", "try again, or ask the cluster's administrators")


def _partition_faults(recipe: Recipe, cluster: Cluster, everywhere: list[Node]) -> Iterator[Fault]:
    names = sorted({node.partition for node in everywhere})
    asked = partitions_for(cluster, everywhere)
    if not asked or set(asked) - set(names):
        problem = f"there is no partition {cluster.partition}" if asked else "the cluster has no default partition"
        fix = did_you_mean(cluster.partition or "", names, f"--partition {either(names or ['NAME'])}")
        yield Fault("partition", f"{problem}; it has {', '.join(names)}", fix)
        return
    nodes, hardware, where = [n for n in everywhere if n.partition in asked], recipe.hardware, ",".join(asked)
    limit = max((node.time_limit for node in nodes), key=lambda text: minutes(text) or float("inf"))
    if cluster.time_limit and (minutes(cluster.time_limit) or 0) > (minutes(limit) or float("inf")):
        yield Fault(
            "time-limit", f"--time-limit {cluster.time_limit} is over the {limit} of {where}", f"--time-limit {limit}"
        )
    if len(nodes) < hardware.nodes:
        message = f"the plan takes {plural(hardware.nodes, 'node')}, and {where} has {len(nodes)}"
        yield Fault("partition", message, f"--num-gpus {len(nodes) * hardware.gpus_per_node}")
    cores, each = max(node.cpus for node in nodes), cpus_per_task(recipe, cluster)
    if each * hardware.gpus_per_node > cores:
        message = f"{hardware.gpus_per_node} ranks x {each} cores are more than the {cores} of a node of {where}"
        fewer = cores // hardware.gpus_per_node
        yield Fault("partition", message, f"--cpus-per-task {fewer}" if fewer else f"--gpus-per-node {cores}")
    if hardware.is_cpu or cluster.gpu_request == "none":
        return
    most = max(node.gpus for node in nodes)
    kinds = {kind for node in nodes for entry in node.gres.split(",") if (kind := device_in(entry))}
    if most < hardware.gpus_per_node:
        fix = (
            f"--gpus-per-node {most}"
            if most
            else "another --partition; or --gpu-request none, if its nodes do have GPUs"
        )
        yield Fault(
            "gpus",
            f"the plan takes {hardware.gpus_per_node} GPUs a node, and Slurm has {most} on those of {where}",
            fix,
        )
    elif kinds and not any(kind.split("-")[0] in hardware.gpu.split("-") for kind in kinds):  # sites omit variants
        yield Fault(
            "gpus", f"the plan is for {hardware.gpu}, and {where} has {either(sorted(kinds))}", f"--gpu {min(kinds)}"
        )


def _test_submission(login: Login, cluster: Cluster, script: str) -> Iterator[Fault]:
    trial = login.run("sbatch", "--test-only", stdin=script)
    if not trial.returncode:
        return
    fix = "correct the option that it names; --dry-run shows the script"
    if "account" in trial.stderr.lower():
        mine = login.run(
            "sh", "-c", 'sacctmgr --noheader --parsable2 show associations user="$(id -un)" format=account'
        )
        fix = (
            f"--account {either(sorted(set(mine.stdout.split())))}" if mine.stdout.split() else "give another --account"
        )
    yield Fault("sbatch", f"Slurm would refuse the job: {complaint(trial)}", fix)


def _closed_partition(login: Login, cluster: Cluster) -> Iterator[Fault]:
    """Faults for a partition that is down, or closed to the account.

    sbatch accepts such a job, which then waits for ever.
    """
    listing = login.run("scontrol", "--all", "--oneliner", "show", "partition").stdout
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in listing.splitlines()]
    for partition in partitions:
        name, allowed = partition.get("PartitionName"), partition.get("AllowAccounts", "ALL").split(",")
        if name != cluster.partition and (cluster.partition or partition.get("Default") != "YES"):
            continue
        if partition.get("State") != "UP":
            yield Fault("partition", f"partition {name} is {partition.get('State')}", "give another --partition")
        # With accounting, a child of an allowed account may be allowed too, and sbatch is the judge.
        elif not {"ALL", cluster.account} & set(allowed) and login.run("sacctmgr", "show", "cluster").returncode:
            yield Fault("account", f"partition {name} is open only to {some(allowed)}", f"--account {allowed[0]}")


def _tool_faults(login: Login, cluster: Cluster) -> Iterator[Fault]:
    if cluster.runtime == "pyxis" and "--container-image" not in login.run("srun", "--help").stdout:
        yield Fault("container", "this cluster's srun has no pyxis", "--container apptainer, or drop --container-image")
    if cluster.mpi:
        plugins = login.run("srun", "--mpi=list")
        if cluster.mpi not in re.split(r"[\s,]+", plugins.stdout + plugins.stderr):
            yield Fault("cluster", f"this cluster's srun has no --mpi={cluster.mpi}", drop("mpi"))
    if cluster.host and login.run("rsync", "--version").returncode:
        yield Fault("ssh", f"{cluster.host} has no rsync", "have it installed, or submit from there")


def _path_faults(login: Login, recipe: Recipe, cluster: Cluster, launch: Launch) -> Iterator[Fault]:
    named = [cluster.container_image, None if cluster.runtime else cluster.python]
    paths = [mount.partition(":")[0] for mount in cluster.mounts] + [
        path for path in named if path and os.path.isabs(path)
    ]
    paths += input_paths(recipe) if cluster.host else []  # the rules have read local ones
    paths += [f"{launch.overlay}/{OVERLAY_MANIFEST}"] if launch.overlay else []
    test = 'for path; do [ -r "$path" ] || [ -r "$path.bin" ] || printf "%s\\0" "$path"; done'
    if missing := login.run("sh", "-c", test, "sh", *paths).stdout.split("\0")[:-1]:
        yield Fault("paths", f"{cluster.host or 'this machine'} cannot read {some(missing)}", "correct the paths")


def _remote_disk_faults(recipe: Recipe, cluster: Cluster) -> list[Fault]:
    folder = (cluster.remote_dir or ".").removeprefix("~/")
    nearest = 'path=$1; while [ ! -e "$path" ]; do path=$(dirname "$path"); done; df -Pk -- "$path"'
    free = re.search(r"(\d+) +\d+% ", cluster.login.run("sh", "-c", nearest, "sh", folder).stdout)
    return disk_faults(recipe, f"{cluster.host}:{folder}", 1024 * int(free[1])) if free else []
