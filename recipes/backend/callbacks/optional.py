"""The loggers and callbacks that options turn on."""

from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from recipes.backend.callbacks.profiles import MemorySnapshot, NsysProfile, TorchProfile
from recipes.backend.callbacks.stragglers import Stragglers
from recipes.backend.patches.nemo import tensor_parallel_buffers
from recipes.backend.transforms.compiling import CompileCache
from recipes.spec.accelerators import is_emulated
from recipes.spec.plan import Plan


def make_callbacks(plan: Plan, folder: Path) -> list[Callback]:
    records = plan.records
    profiles = {NsysProfile: records.nsys, TorchProfile: records.torch_profile, MemorySnapshot: records.memory_profile}
    callbacks = [profile(plan, folder / "profiles") for profile, is_on in profiles.items() if is_on]
    if plan.kernels.compile:
        callbacks.append(CompileCache(plan, folder))
    if plan.hardware.num_gpus > plan.parallelism.pp and not plan.kernels.cuda_graphs:  # those replay no hooks
        callbacks.append(Stragglers(folder))
    if plan.communication.tp_comm_overlap:
        callbacks.append(tensor_parallel_buffers())
    return callbacks


def make_loggers(plan: Plan, folder: Path, wandb_id: str | None) -> list[Logger]:
    records, loggers = plan.records, list[Logger]()
    if is_emulated():  # its losses and times would pass for measured ones
        return loggers
    if records.tensorboard:
        loggers.append(TensorBoardLogger(folder, name="tensorboard", version="", flush_secs=1))
    if records.wandb:
        project = records.wandb_project or "megarecipes"
        loggers.append(WandbLogger(records.wandb_name, folder, id=wandb_id, project=project))
    return loggers
