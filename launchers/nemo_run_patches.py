"""Every change to, and private reach into, nemo-run. Importing this imports nemo-run, and with it torch.

As in `recipes.backend.patches`, each has a test of its name in `tests/upstream` that shows why it is needed.
"""

import re
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

import nemo_run as run
from nemo_run.core.execution.slurm import SlurmBatchRequest
from nemo_run.run import job as jobs
from nemo_run.run.torchx_backend.schedulers import api, local, slurm
from torchx.specs import AppState

from launchers.environment import variables_of_this_job

# sbatch lets these variables override a script's directives.
OVERRIDES = {"account": "ACCOUNT", "partition": "PARTITION", "time": "TIMELIMIT", "qos": "QOS", "export": "EXPORT"}
OVERRIDES |= {"constraint": "CONSTRAINT", "reservation": "RESERVATION", "gres": "GRES", "output": "OUTPUT"}


def keep_job_lists_in(folder: Path) -> None:
    """nemo-run lists the jobs of all experiments in its home folder, which may be read-only."""
    local.LOCAL_JOB_DIRS, slurm.SLURM_JOB_DIRS = str(folder / "jobs.json"), str(folder / "slurm-jobs")


def state_of(job: Any, experiment: run.Experiment) -> AppState | None:
    """The job's state, from its experiment's private runner. None if it cannot tell, as on a full disk.

    The experiment's own `status` prints a report. The job's returns from a `finally`, and so swallows a Ctrl-C.
    """
    with suppress(Exception):
        return experiment._runner.status(job.handle).state
    return None


@dataclass(kw_only=True)
class ScriptExecutor(run.SlurmExecutor):
    """Submits its own batch script from `run_dir`, once `install` has been called for its class.

    nemo-run has no setting for the script, knows its executors by their exact class, and tells them no task or job.
    """

    script: str
    run_dir: str  # as the cluster sees it

    @abstractmethod
    def take(self, task: run.Script | run.Partial) -> None:
        """Called with the task that it is to run, before its script is read."""

    @abstractmethod
    def submitted(self, job_id: str) -> None:
        """Called whoever's experiment submits the job."""

    @classmethod
    def install(cls) -> None:
        for name in ("PARALLEL", "DETACH", "DEPENDENCY"):
            ability = f"_{name}_SUPPORTED_EXECUTORS"
            setattr(run.Experiment, ability, (*getattr(run.Experiment, ability), cls))
        api.EXECUTOR_MAPPING[cls] = api.EXECUTOR_MAPPING[run.SlurmExecutor]
        slurm.SlurmBatchRequest, slurm.SlurmTunnelScheduler.schedule = _Request, _schedule
        jobs.package = _package


def _package(name: str, task: Any, executor: Any, package: Any = jobs.package, **options: Any) -> Any:
    if isinstance(executor, ScriptExecutor):
        executor.take(task)
    return package(name, task, executor=executor, **options)


class _Request(SlurmBatchRequest):
    def materialize(self) -> str:
        return self.executor.script if isinstance(self.executor, ScriptExecutor) else super().materialize()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        executor, command = getattr(self, "executor", None), getattr(self, "launch_cmd", [""])
        if isinstance(executor, ScriptExecutor) and command[0] == "sbatch":
            unset = [f"-u SBATCH_{name}" for key, name in OVERRIDES.items() if f"#SBATCH --{key}=" in executor.script]
            unset += [f"-u {quote(name)}" for name in variables_of_this_job()]
            options = [word for word in command[1:] if word != "--requeue"]
            if executor.dependencies:
                options.append("--kill-on-invalid-dep=yes")
            # nemo-run joins these words for a shell, as they are.
            super().__setattr__("launch_cmd", ["env", *unset, "sbatch", quote(f"--chdir={executor.run_dir}"), *options])


def _schedule(self: Any, dryrun_info: Any, schedule: Any = slurm.SlurmTunnelScheduler.schedule) -> str:
    answer, executor = schedule(self, dryrun_info), dryrun_info.request.executor
    if isinstance(executor, ScriptExecutor):
        executor.submitted(re.findall(r"^\d+", answer, re.MULTILINE)[-1])  # after a banner, and before a cluster's name
    return answer
