"""Compiles the repeated blocks, and keeps what was compiled for a job that is requeued.

A block's `forward` is compiled, so that FSDP's hooks stay outside. Blocks of one kind share one graph.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from recipes.backend.kernels.experts import GroupedExperts, LocalMixture
from recipes.backend.patches.torch import allow_graphs, independent_sizes, keep_masks_small, redo_cheap_operations
from recipes.backend.towers import Tower
from recipes.files.access import PRIVATE_FOLDER, is_ours_alone
from recipes.files.atomic import write_bytes
from recipes.spec.accelerators import is_emulated
from recipes.spec.plan import Plan

STREAMS = ("hidden_states", "encoder_hidden_states")  # what passes from block to block, if not as the first argument
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
MOST_GRAPHS = 64  # a UNet has about twenty kinds of block, and torch gives up at eight


def _traced(forward: Callable, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    # Given the bound method, torch 2.9 would compile each block anew. Nor can it look into diffusers' classes.
    return forward(block, *args, **kwargs), torch.compiler.is_compiling()


class Compiled:
    """A block's `forward`, compiled whole."""

    def __init__(self, block: nn.Module, dynamic: bool, redo_cheap: bool = False) -> None:
        self.block, self.run = block, torch.compile(_traced, fullgraph=True, dynamic=dynamic)
        self.tracing = independent_sizes if dynamic else nullcontext
        self.keeping = redo_cheap_operations if redo_cheap else nullcontext
        self.is_trained = any(weight.requires_grad for weight in block.parameters())
        self.ran_compiled = False  # a variable can turn torch's compiler off, without a word

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The first block's inputs may have other strides, or need no gradient. Either would take a graph of its own.
        args = tuple(self._as_usual(value, is_stream=index == 0) for index, value in enumerate(args))
        kwargs = {name: self._as_usual(value, is_stream=name in STREAMS) for name, value in kwargs.items()}
        with self.tracing(), self.keeping():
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


class CompiledExperts(Compiled):
    """For a rank's experts, which get another number of tokens each time."""

    def __call__(self, tokens: Tensor, *rest: Tensor) -> Any:
        if len(tokens) < 2:  # torch would compile these two sizes apart
            return type(self.block).forward(self.block, tokens, *rest)
        return super().__call__(tokens, *rest)


def compile_blocks(tower: Tower, dynamic: bool, redo_cheap: bool = False) -> None:
    """`dynamic` is for a tower whose number of tokens changes from one batch to the next."""
    allow_graphs(MOST_GRAPHS)
    keep_masks_small()
    for part in chain(*map(_parts, tower.blocks)):
        is_experts = isinstance(part, GroupedExperts)
        compiled = (CompiledExperts if is_experts else Compiled)(part, dynamic or is_experts, redo_cheap)
        part.forward = tower.compiled[part] = compiled


def _parts(module: nn.Module) -> list[nn.Module]:
    """A block is compiled whole, unless it sends tokens to the experts of other ranks.

    The host must read from the router how many it sends, so then the other layers are compiled one by one.
    """
    if isinstance(module, Router):
        return []
    if not any(isinstance(each, MoELayer) and not isinstance(each, LocalMixture) for each in module.modules()):
        return [module]
    return [part for child in module.children() if list(child.parameters()) for part in _parts(child)]


class CompileCache(pl.Callback):
    """Keeps the compiled kernels in the run folder, since a job may be requeued on other nodes or in a new container.

    Loading them runs their code. So they are compiled again if anyone else could have written them.
    """

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder, self.is_written = plan, folder, False

    def on_train_start(self, *args: Any) -> None:
        if is_ours_alone(file := _file_in(self.folder)) and is_ours_alone(file.parent):
            torch.compiler.load_cache_artifacts(file.read_bytes())  # torch passes over what no longer fits

    def on_train_batch_end(self, *args: Any) -> None:
        if self.plan.saving.save and not self.is_written:
            self.is_written = True
            replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
            is_first = replica == parallel_state.get_tensor_model_parallel_rank() == 0
            if is_first and (saved := torch.compiler.save_cache_artifacts()):
                with suppress(PermissionError):  # the folder is someone else's
                    _file_in(self.folder).parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
                    write_bytes(_file_in(self.folder), saved[0], private=True)


def use_a_private_cache() -> None:
    """torch's own cache is in /tmp by default, under a name that any user of the node could have taken first."""
    usual = default_cache_dir()
    if os.getenv(CACHE_VARIABLE, usual) == usual:
        (own := Path(f"{usual}-private")).mkdir(PRIVATE_FOLDER, exist_ok=True)
        os.environ[CACHE_VARIABLE] = str(own) if is_ours_alone(own) else tempfile.mkdtemp(prefix="torchinductor-")


def _file_in(folder: Path) -> Path:
    """Kernels that were tuned on the emulated GPU have a name of their own, so that no real one loads them."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return folder / "compiled" / f"{'emulated-' if is_emulated() else ''}stage-{stage}.bin"
