"""A recipe as a `run.Partial`, with its settings where a recipe of NeMo's has them.

The settings are ours under NeMo's names. So a change is resolved and checked like any option, and any other
name is refused as it is assigned.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from recipes.api.requests import replanned
from recipes.checks import faults_of
from recipes.files.paths import absolute
from recipes.resolving.dimensions import dimensions
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan
from recipes.stored.plans import plan_as_json, plan_from_json

if TYPE_CHECKING:
    import nemo_run as run


# Each annotation names the option that the field stands for.
@dataclass
class Ddp:
    use_megatron_fsdp: Annotated[bool, "fsdp"]
    fsdp_double_buffer: Annotated[bool, "fsdp_double_buffer"]
    nccl_ub: Annotated[bool, "nccl_ub"]
    use_distributed_optimizer: Annotated[bool, "distributed_optimizer"]
    overlap_grad_reduce: Annotated[bool, "overlap_grad_reduce"]
    overlap_param_gather: Annotated[bool, "overlap_param_gather"]


@dataclass
class Strategy:
    tensor_model_parallel_size: Annotated[int, "tp"]
    pipeline_model_parallel_size: Annotated[int, "pp"]
    virtual_pipeline_model_parallel_size: Annotated[int | None, "vp"]
    context_parallel_size: Annotated[int, "cp"]
    expert_model_parallel_size: Annotated[int, "ep"]
    expert_tensor_parallel_size: Annotated[int | None, "etp"]
    sequence_parallel: Annotated[bool, "sequence_parallel"]
    use_sharp: Annotated[bool, "sharp"]
    ddp: Ddp


@dataclass
class Trainer:
    max_steps: Annotated[int, "max_steps"]
    num_nodes: Annotated[int, "nodes"]
    devices: Annotated[int, "gpus_per_node"]
    callbacks: Annotated[list, "callbacks"]
    strategy: Strategy


@dataclass
class ModelConfig:
    num_layers: Annotated[int | None, "num_layers"]
    hidden_size: Annotated[int | None, "hidden_size"]


@dataclass
class Model:
    config: ModelConfig


@dataclass
class Data:
    global_batch_size: Annotated[int, "global_batch_size"]
    micro_batch_size: Annotated[int, "micro_batch_size"]
    seq_length: Annotated[int | None, "seq_length"]


@dataclass
class OptimizerConfig:
    lr: Annotated[float, "lr"]
    weight_decay: Annotated[float, "weight_decay"]
    adam_beta1: Annotated[float, "adam_beta1"]
    adam_beta2: Annotated[float, "adam_beta2"]
    adam_eps: Annotated[float, "adam_eps"]
    clip_grad: Annotated[float, "clip_grad"]


@dataclass
class Scheduler:
    warmup_steps: Annotated[int, "warmup_steps"]
    min_lr: Annotated[float | None, "min_lr"]


@dataclass
class Optim:
    config: OptimizerConfig
    lr_scheduler: Scheduler


@dataclass
class Training:
    """The arguments of `train`."""

    plan: Annotated[str, "plan"]
    folder: Annotated[str, "folder"]
    model: Model
    trainer: Trainer
    data: Data
    optim: Optim


def train(plan: str, folder: str, model: Model, trainer: Trainer, data: Data, optim: Optim) -> dict[str, Any]:
    """Train this rank, and return what took effect."""
    from recipes.backend.loading import import_training

    resolved = plan_of(Training(plan, folder, model, trainer, data, optim))
    if faults := faults_of(resolved):
        raise RecipeError(faults)
    wanted, started = resolved.hardware.num_gpus, int(os.getenv("WORLD_SIZE") or os.getenv("SLURM_NTASKS") or 1)
    if started not in (1, wanted):  # one starts the others itself
        message = f"the executor started {started} ranks, and the trainer takes {wanted}"
        raise refusal("machine", message, "make trainer.num_nodes and trainer.devices agree with the executor")
    import_training(resolved)
    from recipes.backend.train import train as train_rank

    return train_rank(resolved, Path(folder), _show_step, trainer.callbacks)


def _show_step(metrics: dict[str, Any]) -> None:
    if os.getenv("RANK", os.getenv("SLURM_PROCID", os.getenv("LOCAL_RANK", "0"))) == "0":
        print(f"step {metrics['step']}: loss {metrics['loss']:.6f}", flush=True)


def as_partial(plan: Plan, folder: str | os.PathLike[str]) -> "run.Partial":
    import nemo_run as run

    values = _values(plan) | {"plan": json.dumps(plan_as_json(plan)), "folder": str(absolute(folder)), "callbacks": []}

    def arguments(kind: Any) -> dict[str, Any]:
        return {
            each.name: run.Config(each.type, **arguments(each.type))
            if is_dataclass(each.type)
            else values[get_args(each.type)[1]]
            for each in fields(kind)
        }

    return run.Partial(train, **arguments(Training))


def plan_of(partial: Any) -> Plan:
    """The plan that a partial was made from, resolved again with the settings that have changed since."""
    now = dict(_settings(partial, Training))
    plan = plan_from_json(json.loads(now["plan"]), Path("the partial's plan"))
    changes = {name: now[name] for name, value in _values(plan).items() if now.get(name, value) != value}
    changes |= {name: 1 for name in ("vp", "etp") if name in changes and not changes[name]}
    changes.pop("nodes", None)
    devices = {"num_gpus": now["nodes"] * now["gpus_per_node"], "gpus_per_node": now["gpus_per_node"]}
    return replanned(plan, changes | devices) if changes or now["nodes"] != plan.hardware.nodes else plan


def _values(plan: Plan) -> dict[str, Any]:
    sizes, layout = dimensions(plan.architecture), plan.parallelism
    values = (
        {"seq_length": None}
        | plan.settings
        | {"nodes": plan.hardware.nodes, "vp": layout.vp if layout.vp > 1 else None}
    )
    return values | {name: sizes[path] for name, path in plan.architecture.size_fields.items()}


def _settings(part: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    for each in fields(kind):
        value = getattr(part, each.name)
        if not is_dataclass(each.type):
            yield get_args(each.type)[1], value
        elif getattr(value, "__fn_or_cls__", type(value)) is each.type:
            yield from _settings(value, each.type)
        else:
            raise refusal("partial", f"{each.name} was replaced as a whole", "set its fields, or use --customize")
