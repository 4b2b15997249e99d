"""The batch script for whichever task a user adds with `slurm_executor`. Importing this imports nemo-run."""

import json
import os
from dataclasses import replace

import nemo_run as run
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer

from launchers.credentials import holds_a_secret
from launchers.run_folder import RunFolder
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.script import OWN_TASK, WORKER, sbatch_script
from launchers.task import worker_task
from recipes.files.atomic import write_bytes, write_json
from recipes.spec.faults import RecipeError, refusal

TASK = "task"  # a folder in the run's, for what the task consists of


def script_for(task: run.Script | run.Partial, folder: RunFolder, cluster: Cluster, launch: Launch) -> str:
    ours = worker_task(folder)
    is_ours = isinstance(task, run.Script) and task.path == WORKER
    if is_ours and task.args != ours.args:
        raise refusal("task", "this worker_task is for another run folder than its executor", "give both one folder")
    given = task.env if isinstance(task, run.Script) else {}
    variables = [f"{name}={value}" for name, value in given.items() if not (is_ours and ours.env.get(name) == value)]
    launch = replace(launch, env=(*launch.env, *variables))
    if faults := list(launch.faults()):
        raise RecipeError(faults)
    if is_ours:
        return sbatch_script(folder.recipe(), cluster, launch)
    command, files, source = _command(task, cluster)
    _claim(folder, command, files)
    if source and cluster.runtime:
        cluster = replace(cluster, mounts=(*cluster.mounts, f"{source}:{source}"))
    if source and task.m and "PYTHONPATH" not in launch.variables:
        launch = replace(launch, env=(*launch.env, f"PYTHONPATH={_with_inherited(source)}"))
    return sbatch_script(folder.recipe(), cluster, launch, OWN_TASK, command)


def _command(task: run.Script | run.Partial, cluster: Cluster) -> tuple[list[str], dict[str, str], str | None]:
    """The task's command, the files that it needs in the run folder, and the folder that its code is in."""
    if not isinstance(task, run.Script):
        runner = ["python", "-m", "nemo_run.core.runners.fdl_runner", f"{TASK}/partial"]
        return runner, {"partial": ZlibJSONSerializer().serialize(task)}, None
    if task.inline:
        return [task.entrypoint, f"{TASK}/inline", *task.args], {"inline": task.inline}, None
    if task.m:
        return [task.entrypoint, "-m", task.path, *task.args], {}, None if cluster.host else os.getcwd()
    if not os.path.isfile(task.path) and not (cluster.host or cluster.runtime):
        raise refusal("task", f"there is no script {task.path}", "correct its path")
    if cluster.host or not os.path.isfile(task.path):  # a path of the cluster, or of the image
        return [task.entrypoint, task.path, *task.args], {}, None
    path = os.path.abspath(task.path)
    return [task.entrypoint, path, *task.args], {}, os.path.dirname(path)


def _with_inherited(source: str) -> str:
    return os.pathsep.join(filter(None, [source, os.getenv("PYTHONPATH")]))


def _claim(folder: RunFolder, command: list[str], files: dict[str, str]) -> None:
    """Write the task into the folder, which must hold no other."""
    if holds_a_secret(" ".join([*command, files.get("inline", "")])):
        raise refusal(
            "secret", "the task holds what looks like a secret", "export it in the shell; the job inherits it"
        )
    record, content = folder.path / TASK / "command.json", {"command": command, "files": files}
    if record.exists() and json.loads(record.read_bytes()) != content:
        raise refusal("task", f"{folder.path} has a task already", "make a run folder and an executor for each task")
    record.parent.mkdir(exist_ok=True)
    write_json(record, content)
    for name, text in files.items():
        write_bytes(record.with_name(name), text.encode())
