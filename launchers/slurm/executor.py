"""nemo-run's SlurmExecutor, made to submit a run folder with our batch script. Importing this imports nemo-run."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import nemo_run as run
from nemo_run.core.execution.slurm import SlurmJobDetails

from launchers.nemo_run_patches import ScriptExecutor
from launchers.run_folder import RunFolder
from launchers.slurm.cluster import Cluster
from launchers.slurm.staging import place_of, stage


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


def make_executor(folder: RunFolder, cluster: Cluster, script: str) -> RunFolderExecutor:
    recipe, run_dir, tunnel = folder.recipe(), place_of(folder, cluster), run.LocalTunnel(job_dir="")
    stage(folder, cluster, script, run_dir)
    if cluster.host:
        host, user = cluster.host.rpartition("@")[2], cluster.login.run("id", "-un").stdout.split()[-1]
        tunnel = run.SSHTunnel(host=host, user=user, port=cluster.port, identity=cluster.identity, job_dir=".nemo_run")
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
