"""A site's settings. Nothing is assumed: what is unset is left to Slurm's own defaults."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from launchers.slurm.login import Login
from recipes.api.recipe import Recipe
from recipes.spec.faults import Fault, shown
from recipes.spec.fixes import drop, use
from recipes.spec.options import flag, option

# sbatch options that follow from the plan or have flags of their own, and the flag to use.
OWNED = {
    **{name: f"--{name}" for name in ("account", "partition", "qos", "constraint", "reservation", "job-name")},
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "--num-gpus and --gpus-per-node"),
    **dict.fromkeys(("gres", "gpus", "gpus-per-node", "gpus-per-task"), "--gpu-request"),
    **dict.fromkeys(("output", "error", "chdir"), "--log-dir"),
    **dict.fromkeys(("array", "wrap", "wait"), "one run for each command"),
    **dict.fromkeys(("requeue", "no-requeue", "open-mode"), "--requeues"),
    "signal": "--save-seconds",
    "time": "--time-limit",
    "cpus-per-task": "--cpus-per-task",
    "export": "--env",
}
TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)


@dataclass(frozen=True)
class Cluster:
    account: str | None = option(None, "the account to charge", aliases=("-a",))
    partition: str | None = option(None, "the partition, or several with commas", aliases=("-p",))
    time_limit: str | None = option(None, "minutes, HH:MM:SS or D-HH:MM:SS", aliases=("-t", "--time_limit"))
    qos: str | None = option(None, "the quality of service")
    constraint: str | None = option(None, "features that the nodes must have")
    reservation: str | None = option(None, "the reservation to run in")
    job_name: str | None = option(None, "the job's name; the family and preset when unset")
    sbatch: tuple[str, ...] = option(
        (), "other sbatch options, as 'key=value;key'", separator=";", aliases=("--additional_slurm_params",)
    )
    gpu_request: str = option(
        "gres", "how GPUs are asked for; none where Slurm does not know them", choices=("gres", "gpus-per-node", "none")
    )
    cpus_per_task: int | None = option(None, "cores for each rank; enough for its loaders when unset", most=4096)
    cpu_bind: str | None = option(None, "srun's --cpu-bind, such as cores or ldoms")
    mpi: str | None = option(None, "srun's --mpi, such as pmix; the workers need none")
    container_image: str | None = option(None, "the image to run in", path=True, aliases=("-i", "--container_image"))
    container: str | None = option(None, "what runs the image; pyxis when unset", choices=("pyxis", "apptainer"))
    mounts: tuple[str, ...] = option(
        (), "more of SOURCE[:TARGET] for the container", separator=",", aliases=("-cm", "--custom_mounts")
    )
    python: str | None = option(None, "the nodes' Python; this one on bare metal, or else `python`, when unset")
    setup: str | None = option(None, "shell commands that run before the workers start, such as `module load cuda`")
    vboost: bool = option(
        False, "give the tensor cores more of the power, with sudo", aliases=("-vb", "--enable_vboost")
    )
    host: str | None = option(None, "[USER@]HOST of a login node, to submit through SSH")
    port: int | None = option(None, "its SSH port", most=65535)
    identity: str | None = option(None, "the file of its SSH key", path=True)
    remote_dir: str | None = option(None, "where run folders go there; megarecipes-runs in the home folder when unset")
    requeues: int | None = option(
        None,
        "how often a run that saves is requeued at its time limit, on preemption or node failure; 10 when unset",
        least=0,
        most=1000,
    )
    save_seconds: int | None = option(
        None, "how long before the time limit it saves; 300, or a quarter of a short limit, when unset", most=65535
    )
    detach: bool = option(False, "return once the job is submitted")

    @property
    def login(self) -> Login:
        return Login(self.host, self.port, self.identity)

    @property
    def runtime(self) -> str | None:
        return (self.container or "pyxis") if self.container_image else None

    @property
    def most_requeues(self) -> int:
        return 10 if self.requeues is None else self.requeues

    @property
    def limit_seconds(self) -> float:
        return 60 * (minutes(self.time_limit or "") or math.inf)

    @property
    def extra_directives(self) -> dict[str, str | bool]:
        items = (item.lstrip("-").partition("=") for item in self.sbatch)
        return {key.strip().replace("_", "-"): value.strip() if equals else True for key, equals, value in items}

    @property
    def sets_memory(self) -> bool:
        return any(key in self.extra_directives for key in ("mem", "mem-per-cpu", "mem-per-gpu"))

    def faults(self, recipe: Recipe) -> Iterator[Fault]:
        yield from self._lacking(("container", "mounts"), "container_image")
        yield from self._lacking(("port", "identity", "remote_dir"), "host")
        if self.time_limit and minutes(self.time_limit) is None:
            yield Fault("slurm", f"--time-limit {shown(self.time_limit)} is not a time", "give one such as 04:00:00")
        yield from self.login_faults()
        if recipe.hardware.is_cpu and (self.vboost or self.gpu_request == "gpus-per-node"):
            yield Fault("slurm", "--vboost and --gpu-request have no effect on CPU ranks", "drop them, or give --gpu")
        for name in ("requeues", "save_seconds"):
            if getattr(self, name) and not recipe.saving.save:
                yield Fault("slurm", f"{flag(name)} has no effect on a run that saves no checkpoint", use(save=True))
        if (self.save_seconds or 0) >= self.limit_seconds:
            message = f"--save-seconds {self.save_seconds} leaves nothing of --time-limit {self.time_limit}"
            yield Fault("slurm", message, drop("save_seconds"))
        for key in self.extra_directives:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
                yield Fault("slurm", f"--sbatch {shown(key)} is not the long name of an option", "give it as key=value")
            elif key in OWNED:
                yield Fault("slurm", f"--sbatch {key} would override the plan", f"drop it, and use {OWNED[key]}")
        for name in ("account", "partition", "qos", "constraint", "reservation", "job_name", "sbatch"):
            value = getattr(self, name) or ""
            if re.search(r"['\"\\\x00-\x1f]", "".join(value)):
                message = f"{flag(name)} has a quote, a backslash or a line break, which sbatch would not read as typed"
                yield Fault("slurm", message, "remove it")

    def login_faults(self) -> Iterator[Fault]:
        if self.host and not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", self.host):
            yield Fault("slurm", f"--host {shown(self.host)} is not [USER@]HOST", "give the port with --port")
        if self.identity and not re.fullmatch(r"[\w./@+-]+", self.identity):
            yield Fault("slurm", "nemo-run would split --identity at its special characters", "link it to a plain path")

    def _lacking(self, names: tuple[str, ...], needed: str) -> Iterator[Fault]:
        for name in names:
            if getattr(self, name) and not getattr(self, needed):
                yield Fault("slurm", f"{flag(name)} has no effect without {flag(needed)}", drop(name))


def minutes(text: str) -> float | None:
    """A time in any of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    if not (match := TIME.fullmatch(text.strip())):
        return None
    days, *rest = match.groups()
    parts = [int(part) for part in rest if part is not None]
    units = (60, 1, 1 / 60) if days is not None or len(parts) == 3 else (1, 1 / 60)
    return 1440 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
