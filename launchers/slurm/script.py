"""The batch script. It names no run: it is submitted from the run folder, which holds the plan and the code.

nemo-run's own template traces every variable into the log, quotes none of its values, and can be rendered only by
importing torch.
"""

import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from shlex import quote

from launchers.environment import worker_variables
from launchers.overlay.folder import Overlay
from launchers.run_folder import CUT_SHORT, START, SUCCEEDED
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.mounts import hub_cache, mounts
from recipes.api.recipe import Recipe
from recipes.estimate.host import cores_per_rank, node_bytes
from recipes.spec.accelerators import AMD, NVIDIA
from recipes.spec.devices import devices, vendor_of
from recipes.stored.stopping import SAVES_ON_SIGNAL

LOG = "logs/slurm.log"
CODE = "code"
WORKER, OWN_TASK = "launchers.worker", "launchers.own_task"
JOB_ID = "job-id"
APPTAINER_LIBRARIES = "/.singularity.d/libs"  # where --nv puts the driver. Triton asks ldconfig, which knows another.

# Under plain sbatch, the variables of these options may be those of another job, and srun would obey them.
INHERITED = (
    "cpu-bind",
    "mem-bind",
    "mem-per",
    "distribution",
    "gpu-bind",
    "tres-bind",
    "tres-per-task",
    "cpus-per-gpu",
)
RENDEZVOUS = r"""first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(scontrol --all show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=$((20000 + SLURM_JOB_ID % 10000))"""
# Slurm also requeues by itself, after a node failure, so the start is bounded as well.
BEFORE_SAVING_RUN = f"""starts=$((${{{{SLURM_RESTART_COUNT:-0}}}} + 1))
echo "{START} $starts"
if [ "$starts" -gt {{starts}} ]; then touch {CUT_SHORT}; exit 1; fi
rm -f {CUT_SHORT} logs/*.error.json"""
ONE_JOB = f"""if [ -e {JOB_ID} ] && [ "$(cat {JOB_ID})" != "$SLURM_JOB_ID" ]; then
    echo "This folder has had its job. To go on from it, launch with --resume."; exit 1
fi
echo "$SLURM_JOB_ID" >{JOB_ID}
"""
OR_STOPPED = f' || [ -e "$run_dir/{CUT_SHORT}" ]'
AFTER_SAVING_RUN = f"""cd "$run_dir"
[ -e {CUT_SHORT} ] || exit 0
[ "$starts" -lt {{starts}} ] || exit 1
# A job that was cancelled saves too, and stays cancelled.
[ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ] || exit 1
scontrol requeue "$SLURM_JOB_ID"\
"""


def cpus_per_task(recipe: Recipe, cluster: Cluster) -> int:
    return cluster.cpus_per_task or cores_per_rank(recipe)


def directives(recipe: Recipe, cluster: Cluster) -> dict[str, object]:
    hardware, per_node = recipe.hardware, recipe.hardware.gpus_per_node
    request = "none" if hardware.is_cpu else cluster.gpu_request
    rack = devices()[hardware.gpu].rack_nodes if hardware.gpu in devices() else None
    chosen = {
        "job-name": cluster.job_name or f"{recipe.family}-{recipe.model}",
        **{name: getattr(cluster, name) for name in ("account", "partition", "qos", "constraint", "reservation")},
        "time": cluster.time_limit and cluster.time_limit.strip(),
        "nodes": hardware.nodes,
        "ntasks-per-node": per_node,
        "cpus-per-task": cpus_per_task(recipe, cluster),
        "mem": None if cluster.sets_memory else f"{math.ceil(node_bytes(recipe) / 2**30)}G",
        "gres": f"gpu:{per_node}" if request == "gres" else None,
        "gpus-per-node": per_node if request == "gpus-per-node" else None,
        # Slurm's GPU count keeps other jobs off the GPUs. Without it, only a whole node does.
        "exclusive": True if request == "none" and not hardware.is_cpu else None,
        "network": "sharp" if recipe.communication.sharp else None,
        # Equal parts of the job, each within one NVLink domain.
        "segment": max(n for n in range(1, rack + 1) if hardware.nodes % n == 0)
        if rack and hardware.nodes > rack
        else None,
        "output": LOG,
        "export": "ALL",
        **_requeueing(recipe, cluster),
        "kill-on-invalid-dep": "yes" if "dependency" in cluster.extra_directives else None,
    }
    return {key: value for key, value in (chosen | cluster.extra_directives).items() if value is not None}


def _requeueing(recipe: Recipe, cluster: Cluster) -> dict[str, object]:
    if not recipe.saving.save:
        return {"no-requeue": True}  # a second start would begin at step 0, in the same folder
    lead = cluster.save_seconds or math.ceil(min(300, cluster.limit_seconds / 4))
    return {"requeue" if cluster.most_requeues else "no-requeue": True, "open-mode": "append", "signal": f"USR1@{lead}"}


def python_of(cluster: Cluster, launch: Launch) -> str:
    """The nodes' Python: the one that was given, or the overlay's, or else this one where the nodes share it."""
    overlay = Overlay.open(launch.overlay) if launch.overlay and not cluster.host else None
    if cluster.python:
        return cluster.python
    if cluster.runtime or cluster.host:
        return overlay.stack.executable if overlay and overlay.image else "python"
    return overlay.python_here if overlay else sys.executable


def sbatch_script(
    recipe: Recipe, cluster: Cluster, launch: Launch, program: str = WORKER, task: Sequence[str] = ()
) -> str:
    """The script that runs a module on each rank. `task` is a user's own command, for the module that runs such."""
    header = [
        f"#SBATCH --{key}" + ("" if value is True else f"={quote(str(value))}")
        for key, value in directives(recipe, cluster).items()
    ]
    boost = 'srun --ntasks="$SLURM_NNODES" --ntasks-per-node=1 sudo nvidia-smi boost-slider --vboost 1'
    command = [
        *_variables(recipe, cluster, launch),
        f"{quote(python_of(cluster, launch))} -m {shlex.join([program, '.', *task])}",
    ]
    steps = [
        "\n".join(["#!/bin/bash", *header]),
        f"set -e\nrun_dir=$PWD\n{_forgetting(cluster)}",
        recipe.saving.save and BEFORE_SAVING_RUN.format(starts=cluster.most_requeues + 1),
        cluster.setup and cluster.setup.strip(),
        RENDEZVOUS,
        cluster.vboost and boost,
        " \\\n    ".join(["srun", *_srun(recipe, cluster, launch), *command])
        + (OR_STOPPED if recipe.saving.save else ""),
        task and f'[ -e "$run_dir/{CUT_SHORT}" ] || touch "$run_dir/{SUCCEEDED}"',
        recipe.saving.save and AFTER_SAVING_RUN.format(starts=cluster.most_requeues + 1),
    ]
    return "\n\n".join(str(step) for step in steps if step) + "\n"


def _forgetting(cluster: Cluster) -> str:
    starts = (name.upper().replace("-", "_") for name in INHERITED if name not in cluster.extra_directives)
    return "unset " + " ".join(f'"${{!SLURM_{start}@}}"' for start in starts)


def standalone(script: str, run_dir: str) -> str:
    """The script for plain `sbatch`, from any folder. It notes its job's id, and runs as no second job."""
    header, _, body = script.partition("\n\n")
    lines = [f"#SBATCH --chdir={quote(run_dir)}"] + ([] if "--open-mode" in header else ["#SBATCH --open-mode=append"])
    return "\n".join([header, *lines, "", ONE_JOB, body])


def _srun(recipe: Recipe, cluster: Cluster, launch: Launch) -> Iterator[str]:
    yield f'--chdir="$run_dir" --kill-on-bad-exit=1 --cpus-per-task={cpus_per_task(recipe, cluster)}'
    for name, value in {"cpu-bind": cluster.cpu_bind, "mpi": cluster.mpi}.items():
        if value:
            yield f"--{name}={quote(value)}"
    listed = '"$run_dir:$run_dir"' + "".join("," + quote(mount) for mount in mounts(recipe, cluster, launch))
    if cluster.runtime == "pyxis":
        yield f"--container-image={quote(str(cluster.container_image))}"
        yield f'--container-mounts={listed} --container-workdir="$run_dir"'
    elif cluster.runtime == "apptainer":
        amd = vendor_of(recipe.hardware.gpu) == AMD
        gpus = "" if recipe.hardware.is_cpu else " --rocm" if amd else " --nv"
        yield f'apptainer exec{gpus} --bind {listed} --pwd "$run_dir" {quote(str(cluster.container_image))}'


def _variables(recipe: Recipe, cluster: Cluster, launch: Launch) -> Iterator[str]:
    # Through `env`, since an image's own variables would win over exported ones.
    yield 'env MASTER_ADDR="$address" MASTER_PORT="$port"' + (f" {SAVES_ON_SIGNAL}=1" if recipe.saving.save else "")
    cache = hub_cache(recipe, cluster)
    variables = ({"HF_HUB_CACHE": cache} if cache else {}) | launch.variables
    defaults = worker_variables(recipe) | {"OMP_NUM_THREADS": str(cpus_per_task(recipe, cluster))}
    if cluster.runtime == "apptainer" and not recipe.hardware.is_cpu and vendor_of(recipe.hardware.gpu) == NVIDIA:
        variables = {"TRITON_LIBCUDA_PATH": APPTAINER_LIBRARIES} | variables
    yield from (f'{name}="${{{name}:-{value}}}"' for name, value in defaults.items() if name not in variables)
    yield from (f"{name}={quote(value)}" for name, value in variables.items() if name != "PYTHONPATH")
    overlay = f":{quote(launch.overlay)}" if launch.overlay else ""
    more = ":" + quote(variables["PYTHONPATH"]) if "PYTHONPATH" in variables else '"${PYTHONPATH:+:$PYTHONPATH}"'
    yield f"PYTHONPATH={CODE}{overlay}{more} PYTHONSAFEPATH=1"
