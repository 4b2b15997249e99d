"""The flags of torchrun, sbatch and diffusers' scripts, turned into ours where they mean the same."""

import re
from collections.abc import Collection, Sequence

from perf_scripts.planning.words import Typed, split, with_value
from recipes.spec.faults import Fix
from recipes.spec.options import flag
from recipes.spec.spellings import meant_by, same_as
from recipes.spec.yaml import plain_key

SHORT = {
    "-A": "account",
    "-J": "job_name",
    "-q": "qos",
    "-C": "constraint",
    "-N": "nodes",
    "-n": "ntasks",
    "-G": "gpus",
}
NODES = ("nodes", "nnodes", "num_nodes", "num_machines")
PER_DEVICE = ("train_batch_size", "per_device_train_batch_size")
ACCUMULATION = "gradient_accumulation_steps"
VALUES = {("mixed_precision", "no"): "fp32", ("lr_scheduler", "constant_with_warmup"): "constant"}
FOR_SBATCH = ("mem", "mem_per_gpu", "exclusive", "nodelist", "exclude", "dependency", "mail_user", "mail_type")
# torchrun's, for what the launcher decides.
RENDEZVOUS = re.compile(r"standalone|master_(addr|port)|node_rank|rdzv_\w+|main_process_port")


def respelled(arguments: Sequence[str], flags: Collection[str], options: Collection[str]) -> list[str]:
    """The arguments with our flags for theirs. `flags` are known as they are, and `options` are the names of ours."""
    typed = split(arguments)
    values = {_name(each.flag): each.values[0] for each in typed if len(each.values) == 1}
    for alias, name in {"gn": "gpus_per_node", "ng": "num_gpus", "mb": "micro_batch_size"}.items():
        values |= {name: values[alias]} if alias in values else {}
    counts = _Counts(values, {_name(each.flag) for each in typed})
    words = []
    for each in typed:
        is_ours = each.flag in flags or not each.flag
        words += (not is_ours and _ours(each, counts, flags, options)) or each.words
    return words


def _name(typed: str) -> str:
    return SHORT.get(typed) or plain_key(typed.lstrip("-"))


class _Counts:
    """The numbers that several of their flags give together."""

    def __init__(self, values: dict[str, str], names: set[str]) -> None:
        gres = re.fullmatch(r"gpu:(?:[\w.-]+:)?(\d+)", values.get("gres", ""))
        self.values = values | ({"gres": gres[1]} if gres else {})
        self.names = names
        self.has_nodes = not names.isdisjoint(NODES)
        self.nodes = self.of(*NODES)
        self.per_node = self.of("gpus_per_node", "nproc_per_node", "ntasks_per_node", "gres")
        self.total = self.of("num_gpus", "ntasks", "gpus", "num_processes")
        self.micro_batch = self.of(*PER_DEVICE, "micro_batch_size")

    def of(self, *names: str) -> int:
        """The first positive whole number that one of these flags has, or 0."""
        texts = (self.values.get(name, "") for name in names)
        return next((int(text) for text in texts if re.fullmatch(r"[0-9]{1,9}", text)), 0)


def _ours(typed: Typed, counts: _Counts, flags: Collection[str], options: Collection[str]) -> list[str]:
    """Our words for one flag of theirs; none if we have no equal."""
    name, value = _name(typed.flag), " ".join(typed.values)
    if not (typed.flag.startswith("--") or typed.flag in SHORT):
        return []
    if flag(name) in flags and (typed.flag.islower() or typed.flag in SHORT):  # ours, with underscores or in short
        return [typed.words[0].replace(typed.flag, flag(name), 1), *typed.words[1:]]
    if name in FOR_SBATCH and len(typed.values) <= 1:
        return ["--sbatch", flag(name)[2:] + (value and f"={value}")]
    if name == "gradient_checkpointing" and value.lower() in ("", "true"):
        return ["--recompute", "full"]
    if len(typed.values) != 1:
        return []
    if ours := same_as(name, options):
        return with_value(flag(ours), VALUES.get((name, value), value))
    if name == "resolution" and "height" in options:
        return with_value("--height", value) + with_value("--width", value)
    if name == "report_to" and value in ("wandb", "tensorboard"):
        return [flag(value)]
    return (_devices(name, counts) or _batch(name, counts)) if counts.of(name) else []


def _devices(name: str, counts: _Counts) -> list[str]:
    if name in NODES and counts.per_node:
        return ["--num-gpus", str(counts.of(name) * counts.per_node)]
    if name in NODES and counts.total and counts.total % counts.of(name) == 0:
        return ["--gpus-per-node", str(counts.total // counts.of(name))]
    if name in ("nproc_per_node", "gres"):
        is_alone = not (counts.has_nodes or counts.total)  # both tools then take one node
        return ["--gpus-per-node", str(counts.of(name)), *(["--num-gpus", str(counts.of(name))] if is_alone else [])]
    return []


def _batch(name: str, counts: _Counts) -> list[str]:
    """Their global batch is the batch of a device, times the steps of accumulation, times the devices."""
    if name == ACCUMULATION:
        return ["--per-device-batch-size", str((counts.micro_batch or 1) * counts.of(name))]
    if name not in PER_DEVICE:
        return []
    is_alone = counts.names.isdisjoint((ACCUMULATION, "global_batch_size", "gb", "per_device_batch_size"))
    size = str(counts.of(name))
    return ["--micro-batch-size", size, *(["--per-device-batch-size", size] if is_alone else [])]


def fix_for_unknown(typed: str, known: Collection[str], otherwise: str) -> str:
    """What to type for an unknown flag: by its meaning if it is another tool's, and else by its letters."""
    name, by_name = _name(typed), {plain_key(each.lstrip("-")): each for each in reversed(list(known))}
    if name in NODES and "gpus_per_node" in by_name:
        text = f"give --num-gpus for all nodes together; or {typed} N with --gpus-per-node"
        return Fix(text, [{"gpus_per_node": 8}], is_guess=True)
    if RENDEZVOUS.fullmatch(name) and "launcher" in by_name:
        return Fix(f"drop {typed}; the launcher tells the ranks where to meet", [{typed: None}], is_guess=True)
    if not (meant := meant_by(name, by_name)):
        return otherwise
    # A slip of the keys keeps its value. That of another tool's flag may mean something else to ours.
    is_slip = meant_by(name, [name]) == name
    return Fix(f"did you mean {by_name[meant]}?", [{typed: by_name[meant]}] if is_slip else [], is_guess=True)
