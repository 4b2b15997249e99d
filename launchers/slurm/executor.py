"""nemo-run's SlurmExecutor, made to submit a run folder with our batch script. Importing this imports nemo-run."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import nemo_run as run
from nemo_run.core.execution.slurm import SlurmJobDetails

from launchers.nemo_run_patches import ScriptExecutor
from launchers.run_folder import RunFolder
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.staging import place_of, stage
from launchers.slurm.tasks import script_for


@dataclass(kw_only=True)
class RunFolderExecutor(ScriptExecutor):
    """Runs a task in one run folder. Of its own fields, only `env_vars` may be changed later."""

    local_dir: str
    cluster: dict[str, Any]
    launch: dict[str, Any] | None  # None where the script is final

    def take(self, task: run.Script | run.Partial) -> None:
        if self.launch:
            folder, cluster, launch = RunFolder(Path(self.local_dir)), Cluster(**self.cluster), Launch(**self.launch)
            launch = replace(launch, env=(*launch.env, *(f"{name}={value}" for name, value in self.env_vars.items())))
            self.script = script_for(task, folder, cluster, launch)
            stage(folder, cluster, self.script, self.run_dir)

    def package(self, packager: Any, job_name: str) -> None:
        """The run folder holds the code already."""

    def submitted(self, job_id: str) -> None:
        login = asdict(Cluster(**self.cluster).login)
        RunFolder(Path(self.local_dir)).save_job({"id": job_id, "login": login, "run_dir": self.run_dir})


RunFolderExecutor.install()


def make_executor(folder: RunFolder, cluster: Cluster, script: str, launch: Launch | None = None) -> RunFolderExecutor:
    """With `launch`, the script is written again for the task that the executor is given."""
    recipe, run_dir, tunnel = folder.recipe(), place_of(folder, cluster), run.LocalTunnel(job_dir="")
    stage(folder, cluster, script, run_dir)
    if cluster.host:
        host, user = cluster.host.rpartition("@")[2], cluster.login.run("id", "-un").stdout.split()[-1]
        tunnel = run.SSHTunnel(host=host, user=user, port=cluster.port, identity=cluster.identity, job_dir=".nemo_run")
    return RunFolderExecutor(
        script=script,
        run_dir=run_dir,
        local_dir=str(folder.path),
        cluster=asdict(cluster),
        launch=asdict(launch) if launch else None,
        tunnel=tunnel,
        account=cluster.account or "",
        partition=cluster.partition,
        nodes=recipe.hardware.nodes,
        ntasks_per_node=recipe.hardware.gpus_per_node,
        packager=run.Packager(),
        job_details=SlurmJobDetails(job_name="workers", folder=f"{run_dir}/logs"),
        poll_estimated_start_time=False,
    )
