"""Trains one rank of a plan for a step, on fake tensors. It changes the process for good, so use a new one."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from lightning.pytorch.callbacks import LambdaCallback

from recipes.backend import build
from recipes.backend.data.module import Sample, Samples
from recipes.backend.patches.fake.ranks import even_experts, fake_ranks
from recipes.backend.patches.fake.tensors import tracked_fake_tensors, without_values
from recipes.backend.patches.lightning import log_into
from recipes.backend.tracing.graphs import allocating_compiler
from recipes.backend.tracing.kernels import gpu_kernels
from recipes.backend.weights.live import start_adam_at
from recipes.spec.parts import CPU
from recipes.spec.plan import Plan
from recipes.spec.recording import Recording
from recipes.spec.saving import Saving

# What a step on synthetic samples of the largest size leaves out of the options of data.
SYNTHETIC = {"path": None, "val_data": None, "val_fraction": None, "buckets": False, "hf_tokenizer": False}


def traced_bytes(plan: Plan, stage: int) -> int:
    """The most bytes of tensors that the first rank of this pipeline stage holds, from set-up to the end of a step."""
    hardware = plan.hardware
    rank = stage * hardware.num_gpus // plan.parallelism.pp
    node, local = divmod(rank, hardware.gpus_per_node)
    place: dict[str, object] = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "WORLD_SIZE": hardware.num_gpus}
    place |= {"LOCAL_WORLD_SIZE": hardware.gpus_per_node, "TORCHELASTIC_RUN_ID": "trace"}
    os.environ.update({name: str(value) for name, value in place.items()})
    for patch in (fake_ranks(rank, hardware.num_gpus), without_values, even_experts, allocating_compiler):
        patch.apply()
    with TemporaryDirectory() as folder:
        with mock.patch.object(build, "compiler_faults", lambda plan: []):  # no code is generated
            model, data, trainer, _ = build.build(_shortened(plan), Path(folder))
        log_into({}, model)
        model.initialize = lambda *args: None  # type: ignore[method-assign]
        if getattr(plan.data, "pack", None):
            data.use_samples(_OneInEachPack)
        # Adam makes its moments after the first backward pass, and every later one finds them there.
        trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: start_adam_at(trainer, 0)))
        with nullcontext() if hardware.is_cpu else gpu_kernels, tracked_fake_tensors() as peak:
            trainer.fit(model, data)
    towers = [tower for chunk in trainer.strategy.megatron_parallel for tower in chunk.towers]
    if not all(block.ran_compiled for tower in towers for block in tower.compiled.values()):
        raise RuntimeError("torch did not compile the blocks")
    return peak()


def _shortened(plan: Plan[Any, Any]) -> Plan:
    """The plan for CPU ranks, with no files, and only the microbatches that it takes to fill the pipeline."""
    layout, batch = plan.parallelism, plan.batch
    most = batch.micro_batch_size * plan.data_parallel_size * layout.pp * (2 if layout.vp > 1 else 1)
    options = SYNTHETIC | {"loader_processes": 0, "pack": getattr(plan.data, "pack", None) or None}
    # The first step is still making the pool's slots, and the moving average comes after it.
    steps = 2 if plan.sharding.fsdp_double_buffer or plan.optimizer.ema else 1
    return replace(
        plan,
        hardware=replace(plan.hardware, gpu=CPU),
        batch=replace(batch, global_batch_size=min(batch.global_batch_size, most)),
        training=replace(plan.training, max_steps=steps),
        saving=Saving(),
        records=Recording(),
        data=replace(plan.data, **{name: value for name, value in options.items() if hasattr(plan.data, name)}),
    )


class _OneInEachPack:
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        sample = self.samples[index]
        return {"lengths": (len(sample["tokens"]),)} | sample
