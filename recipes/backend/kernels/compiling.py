"""Compiles the repeated blocks, and keeps what was compiled for a job that resumes.

A block's `forward` is compiled, so that FSDP's hooks stay outside. Blocks of one kind share one graph.
"""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from recipes.backend.patches.torch import allow_graphs, independent_sizes
from recipes.backend.towers import Tower
from recipes.files.atomic import write_bytes
from recipes.spec.accelerators import is_emulated
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import last_checkpoint

STREAMS = ("hidden_states", "encoder_hidden_states")  # what passes from block to block, if not as the first argument
MOST_GRAPHS = 64  # a UNet has about twenty kinds of block, and torch gives up at eight


def _traced(forward: Callable, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    # Given the bound method, torch 2.9 would compile each block anew. Nor can it look into diffusers' classes.
    return forward(block, *args, **kwargs), torch.compiler.is_compiling()


class Compiled:
    """A block's `forward`, compiled whole."""

    def __init__(self, block: nn.Module, dynamic: bool) -> None:
        self.block, self.run = block, torch.compile(_traced, fullgraph=True, dynamic=dynamic)
        self.tracing = independent_sizes if dynamic else nullcontext
        self.is_trained = any(weight.requires_grad for weight in block.parameters())
        self.ran_compiled = False  # a variable can turn torch's compiler off, without a word

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The first block's inputs may have other strides, or need no gradient. Either would take a graph of its own.
        args = tuple(self._as_usual(value, is_stream=index == 0) for index, value in enumerate(args))
        kwargs = {name: self._as_usual(value, is_stream=name in STREAMS) for name, value in kwargs.items()}
        with self.tracing():
            output, is_compiled = self.run(type(self.block).forward, self.block, args, kwargs)
        if torch.is_grad_enabled():  # samples are made eagerly
            self.ran_compiled = is_compiled
        return output

    def _as_usual(self, value: Any, is_stream: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_contiguous() and value.stride() != value.view(-1).view(value.shape).stride():
            value = value.view(-1).view(value.shape)  # an axis of one can have any stride
        return value.detach().requires_grad_() if is_stream and self.is_trained and not value.requires_grad else value


def compile_blocks(tower: Tower, dynamic: bool) -> None:
    """`dynamic` is for a tower whose number of tokens changes from one batch to the next."""
    allow_graphs(MOST_GRAPHS)
    for block in tower.blocks:
        block.forward = tower.compiled[block] = Compiled(block, dynamic)


class CompileCache(pl.Callback):
    """Keeps the compiled kernels in the run folder, since a job may resume on other nodes or in a new container."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder, self.is_written = plan, folder, False

    def on_train_start(self, *args: Any) -> None:
        resumed = last_checkpoint(self.plan.saving.resume) if self.plan.saving.resume else None
        folders = [self.folder, resumed.path.parents[1]] if resumed else [self.folder]
        if file := next(filter(Path.is_file, map(_file_in, folders)), None):
            torch.compiler.load_cache_artifacts(file.read_bytes())  # torch passes over what no longer fits

    def on_train_batch_end(self, *args: Any) -> None:
        if self.plan.saving.save and not self.is_written:
            self.is_written = True
            is_first = parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
            if is_first and (saved := torch.compiler.save_cache_artifacts()):
                _file_in(self.folder).parent.mkdir(parents=True, exist_ok=True)
                write_bytes(_file_in(self.folder), saved[0])


def _file_in(folder: Path) -> Path:
    """Kernels that were tuned on the emulated GPU have a name of their own, so that no real one loads them."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return folder / "compiled" / f"{'emulated-' if is_emulated() else ''}stage-{stage}.bin"
