"""One rank of one side of step.py: `steps.py SIDE FAMILY STEPS MICROBATCHES`, under torchrun."""

import ctypes
import gc
import os
import sys
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Client

import torch
from torch import distributed

from launchers.machine import detected_options
from recipes import flux, llm
from recipes.api.recipe import Recipe
from recipes.models.flux import Flux
from recipes.models.llama3 import Llama3
from recipes.models.transformer import Stack

ON_GPU = torch.cuda.is_available()


def recipe_for(family: str, pooled: bool, steps: int, microbatches: int) -> Recipe:
    """About 100M parameters. A GPU takes more samples in a microbatch."""
    ranks, micro = int(os.environ["WORLD_SIZE"]), 16 if ON_GPU else 1
    options = {"num_gpus": ranks, "fsdp": True, "fsdp_double_buffer": pooled, "max_steps": steps}
    options |= {
        "micro_batch_size": micro,
        "global_batch_size": micro * ranks * microbatches,
        "precision": "bf16" if ON_GPU else "fp32",
    }
    options |= detected_options(options)
    if family == "flux":
        recipe = flux.pretrain_recipe("tiny", **options, height=256, width=256, text_length=64)
        return replace(recipe, architecture=Flux(joint_blocks=4, single_blocks=7, heads=5))
    recipe = llm.pretrain_recipe("tiny", **options, seq_length=1024 if ON_GPU else 256)
    return replace(recipe, architecture=Llama3(Stack(14, 768, 2048, 12, 4), vocabulary=8192))


class HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes() -> int:
    """What this process has from malloc and has not freed. Resident memory would count what malloc keeps for later."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapUse
    counts = mallinfo().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


class Meter:
    """Takes each step when step.py says so. The last one is not timed: it measures the peak of allocated memory."""

    def __init__(self, recipe: Recipe) -> None:
        gc.collect()
        self.left, self.before, self.peak = recipe.training.max_steps, allocated_bytes(), 0
        self.turns = Client("turns")

    def start_step(self) -> None:
        self.turns.recv()
        self.left -= 1
        if self.left == 0 and ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        elif self.left == 0:
            threading.Thread(target=self._watch, daemon=True).start()
        self.start = time.perf_counter()

    def end_step(self, parameters: int) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - self.start, torch.cuda.max_memory_allocated() if ON_GPU else self.peak
        device = torch.cuda.get_device_name() if ON_GPU else "CPU"
        self.turns.send({"seconds": seconds, "peak": peak, "parameters": parameters, "device": device})

    def _watch(self) -> None:
        while True:
            self.peak = max(self.peak, allocated_bytes() - self.before)
            time.sleep(0.002)


def ours(recipe: Recipe) -> None:
    from recipes.backend.loading import import_training

    import_training(recipe)
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.callbacks.steps import StepRecorder

    meter, parameters = Meter(recipe), recipe.architecture.parameters
    model, data, trainer, _ = recipe.build()
    start = LambdaCallback(on_train_batch_start=lambda *_: meter.start_step())
    end = LambdaCallback(on_train_batch_end=lambda *_: meter.end_step(parameters))
    trainer.callbacks = [start, StepRecorder(lambda step: None), *trainer.callbacks, end]
    trainer.fit(model, data)


def fsdp2(recipe: Recipe) -> None:
    """The library's model, sharded block by block, with the fused AdamW and the clipping that ours has."""
    from diffusers import FluxTransformer2DModel
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    meter, config, batch = Meter(recipe), dict(recipe.architecture.published().config), recipe.batch.micro_batch_size
    distributed.init_process_group("nccl" if ON_GPU else "gloo")
    if recipe.family == "flux":
        model = FluxTransformer2DModel.from_config(config)
        blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    else:
        model = LlamaForCausalLM(LlamaConfig(**config, use_cache=False))
        blocks = model.model.layers
    parameters = sum(weight.numel() for weight in model.parameters())
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if ON_GPU else MixedPrecisionPolicy()
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)

    microbatches = recipe.batch.global_batch_size // (batch * distributed.get_world_size())

    def loss() -> torch.Tensor:
        if recipe.family == "llm":
            tokens = torch.randint(config["vocab_size"], (batch, recipe.data.seq_length), device=device)
            return model(tokens, labels=tokens).loss
        patches, words = recipe.data.height * recipe.data.width // 256, recipe.data.text_length
        with device:
            clean, noise, times = torch.randn(batch, patches, 64), torch.randn(batch, patches, 64), torch.rand(batch)
            text, pooled = torch.randn(batch, words, 4096), torch.randn(batch, 768)
            positions = torch.zeros(patches, 3), torch.zeros(words, 3)
        predicted = model(torch.lerp(clean, noise, times[:, None, None]), text, pooled, times, *positions, times).sample
        return torch.nn.functional.mse_loss(predicted.float(), noise - clean)

    for _ in range(recipe.training.max_steps):
        meter.start_step()
        for _ in range(microbatches):
            (loss() / microbatches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step(parameters)


if __name__ == "__main__":
    side, family, *counts = sys.argv[1:]
    train = {"pooled": ours, "unpooled": ours, "fsdp2": fsdp2}[side]
    train(recipe_for(family, side == "pooled", *map(int, counts)))
    distributed.barrier()
    os._exit(0)
