"""nemo-run's SlurmExecutor, made to submit a run folder with our batch script. Importing this imports nemo-run."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import nemo_run as run
from nemo_run.core.execution.slurm import SlurmJobDetails

from launchers.nemo_run_patches import ScriptExecutor
from launchers.run_folder import RunFolder
from launchers.slurm.cluster import Cluster
from launchers.slurm.login import complaint
from launchers.slurm.script import CODE, sbatch_script
from recipes.files.atomic import write_bytes
from recipes.spec.faults import refusal

PACKAGES = ("recipes", "launchers")


@dataclass(kw_only=True)
class RunFolderExecutor(ScriptExecutor):
    """Runs the plan of one run folder. Its script is fixed, so later changes to its fields are not read."""

    local_dir: str
    login: dict[str, Any]

    def package(self, packager: Any, job_name: str) -> None:
        """The run folder holds the code already."""

    def submitted(self, job_id: str) -> None:
        RunFolder(Path(self.local_dir)).save_job({"id": job_id, "login": self.login, "run_dir": self.run_dir})


RunFolderExecutor.install()


def make_executor(folder: RunFolder, cluster: Cluster, variables: Mapping[str, str]) -> RunFolderExecutor:
    """Puts the script and a copy of this code in the folder, and the folder on the cluster."""
    recipe, root = folder.recipe(), Path(__file__).resolve().parents[2]
    script = sbatch_script(recipe, cluster, variables)
    write_bytes(folder.path / "job.sh", os.fsencode(script))
    for package in PACKAGES:
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(root / package, folder.path / CODE / package, ignore=litter, dirs_exist_ok=True)
    run_dir, tunnel = str(folder.path), run.LocalTunnel(job_dir="")
    if cluster.host:
        run_dir, tunnel = _upload(folder, cluster)
    return RunFolderExecutor(
        script=script,
        run_dir=run_dir,
        local_dir=str(folder.path),
        login=asdict(cluster.login),
        tunnel=tunnel,
        account=cluster.account or "",
        partition=cluster.partition,
        nodes=recipe.hardware.nodes,
        ntasks_per_node=recipe.hardware.gpus_per_node,
        packager=run.Packager(),
        job_details=SlurmJobDetails(job_name="workers", folder=f"{run_dir}/logs"),
        poll_estimated_start_time=False,
    )


def _upload(folder: RunFolder, cluster: Cluster) -> tuple[str, run.SSHTunnel]:
    assert cluster.host
    login = cluster.login
    user, home = login.run("sh", "-c", "id -un; pwd").stdout.splitlines()[-2:]
    run_dir = os.path.join(home, (cluster.remote_dir or "megarecipes-runs").removeprefix("~/"), folder.path.name)
    if (copied := login.push(folder.path, run_dir)).returncode:
        raise refusal("ssh", f"cannot copy the run to {cluster.host}: {complaint(copied)}", "give another --remote-dir")
    host = cluster.host.rpartition("@")[2]
    tunnel = run.SSHTunnel(host=host, user=user, port=cluster.port, identity=cluster.identity, job_dir=".nemo_run")
    return run_dir, tunnel
