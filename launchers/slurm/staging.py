"""Makes a run folder ready to be submitted: its script, a copy of this code, and its place on the cluster."""

import os
from dataclasses import asdict

from launchers.code import copy_added_family, copy_code
from launchers.run_folder import RunFolder
from launchers.slurm.cluster import Cluster
from launchers.slurm.login import complaint
from launchers.slurm.script import CODE, standalone
from recipes.files.atomic import write_bytes
from recipes.spec.faults import refusal

SCRIPT = "job.sh"


def place_of(folder: RunFolder, cluster: Cluster) -> str:
    """The folder's path as the cluster sees it."""
    if not cluster.host:
        return str(folder.path)
    home = cluster.login.run("pwd").stdout.splitlines()[-1]
    return os.path.join(home, (cluster.remote_dir or "megarecipes-runs").removeprefix("~/"), folder.path.name)


def stage(folder: RunFolder, cluster: Cluster, script: str, run_dir: str) -> None:
    write_bytes(folder.path / SCRIPT, os.fsencode(script))
    copy_code(("recipes", "launchers"), folder.path / CODE)
    copy_added_family(folder.recipe().family, folder.path / CODE)
    if cluster.host and (copied := cluster.login.push(folder.path, run_dir)).returncode:
        raise refusal("ssh", f"cannot copy the run to {cluster.host}: {complaint(copied)}", "give another --remote-dir")


def stage_for_sbatch(folder: RunFolder, cluster: Cluster, script: str) -> str:
    """Stage the folder for the user to submit. Returns the path of its script on the cluster."""
    run_dir = place_of(folder, cluster)
    stage(folder, cluster, standalone(script, run_dir), run_dir)
    folder.save_job({"id": None, "login": asdict(cluster.login), "run_dir": run_dir})
    return os.path.join(run_dir, SCRIPT)
