"""Nsight Systems: the command that a profiled rank runs under, and whether it is there."""

import shutil

from launchers.run_folder import RunFolder
from launchers.slurm.cluster import Cluster
from recipes.api.recipe import Recipe
from recipes.spec.faults import Fault


def nsys_command(folder: RunFolder, rank: int) -> list[str]:
    """The command that a profiled rank runs under. It records while the rank has CUDA's profiler on."""
    output = str(folder.path / "profiles" / f"rank-{rank}").replace("%", "%%")
    capture = ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
    files = ["--force-overwrite=true", f"--output={output}"]
    return ["nsys", "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", *capture, *files]


def nsys_faults(recipe: Recipe, cluster: Cluster | None = None) -> list[Fault]:
    """A fault if nsys is not on the path.

    A job inherits the path of its login node. In a container or after --setup, only its workers can tell.
    """
    if not recipe.records.nsys or (cluster and (cluster.runtime or cluster.setup)):
        return []
    if not cluster.login.run("sh", "-c", "command -v nsys").returncode if cluster else shutil.which("nsys"):
        return []
    fix = "install Nsight Systems" + (", or load it with --setup" if cluster else "") + "; or --torch-profile"
    return [Fault("nsys", "--nsys needs nsys, which is not on the path", fix)]
