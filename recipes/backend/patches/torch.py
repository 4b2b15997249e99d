"""What torch offers only under private names, and faults of its releases."""

import os
import warnings
from contextlib import AbstractContextManager
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as partitioning
from torch.fx.experimental import _config as shapes
from torch.utils._pytree import tree_leaves

from recipes.backend.patches import Changes, Patch
from recipes.checks.environment import ALLOCATOR_VARIABLES


def weight_behind(tensor: Tensor) -> nn.Parameter | None:
    """The parameter that `tensor` is, or is a view of. A view's base has no public name."""
    weight = tensor if isinstance(tensor, nn.Parameter) else tensor._base
    return weight if isinstance(weight, nn.Parameter) else None


def version_of(tensor: Tensor) -> int:
    """How often the tensor's memory has been written in place. The count has no public name."""
    return tensor._version


def count_gradient_hooks(weight: Tensor) -> int:
    """The hooks that get the weight's gradient, before or after it is stored. They have no public list."""
    return len(weight._backward_hooks or ()) + len(weight._post_accumulate_grad_hooks or ())


@cache
def keeps_gradient_hooks() -> bool:
    """torch 2.9 drops a weight's hooks once a Python backward has read the weight through `saved_tensors_hooks`.

    Double buffering and offloading both save it so. 2.11 is the first release that was found not to.
    """
    return torch.__version__ >= "2.11"


def flash_attention_of_last(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention whose queries are the last of the keys' tokens, on a GPU.

    The public way to this kernel is `causal_lower_right`, which cannot be compiled.
    """
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=True, scale=scale)[0]


def scaled_mm(left: Tensor, right: Tensor, *scales: Tensor, **options: Any) -> Tensor:
    """The product of two matrices in FP8. torch 2.9 has no public name for it."""
    return torch._scaled_mm(left, right, *scales, **options)


def grouped_mm(tokens: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of tokens times its own matrix. torch 2.9 has no public name for it."""
    return torch._grouped_mm(tokens, weights, offs=ends)


def allow_graphs(count: int) -> None:
    """Let one function have at least so many compiled graphs. torch 2.9 has no public setting for it."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def allow_side_effects() -> None:
    """torch refuses to compile a recomputed block that sets a variable, as transformers' attention does and undoes."""
    if hasattr(torch._dynamo.config, name := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        setattr(torch._dynamo.config, name, True)


@Patch
def gradients_of_compiled_functions() -> Changes:
    """Compiled by torch 2.11, an autograd Function that writes its result in place passes back a gradient of zeros.

    The traced graph returns that result twice, and the gradient goes to the wrong copy. This has torch leave the copy
    out, as 2.12 does by itself. See https://github.com/pytorch/pytorch/issues/180642.
    """
    tracing, name = torch._dynamo.variables.higher_order_ops, "speculate_subgraph_with_auto_output_flattening"
    usual: Any = getattr(tracing, name, None)

    def trace(tx: Any, function: Any, args: Any, kwargs: Any, description: str, **options: Any) -> Any:
        if description == "autograd.Function" and options.get("allow_side_effects"):  # its forward pass
            options["filter_aliased_intermediates"] = True
        return usual(tx, function, args, kwargs, description, **options)

    if usual and "filter_aliased_intermediates" in signature(usual).parameters:
        yield tracing, name, trace


@cache
def one_layout_for_cudnn_gradients() -> torch.library.Library:
    """Up to 2.13, torch looks up cuDNN's plan for attention's backward pass without the strides of the gradient.

    A gradient with other strides than the first, such as a slice of a joined tensor, is then read from the wrong
    memory. FLUX.2's two kinds of block differ so. This gives each gradient its output's strides.
    """
    operator, kernels = "_scaled_dot_product_cudnn_attention_backward", torch.library.Library("aten", "IMPL")

    def backward(keys: Any, gradient: Tensor, *args: Any, **options: Any) -> Any:
        output = args[3]
        if any(size > 1 and gradient.stride(axis) != output.stride(axis) for axis, size in enumerate(output.shape)):
            gradient = torch.empty_like(output).copy_(gradient)
        return usual.call_boxed(keys, gradient, *args, **options)

    if torch.version.cuda and torch.__version__ < "2.14.1":
        usual = torch.library.get_kernel(f"aten::{operator}", "CUDA")
        with warnings.catch_warnings(action="ignore"):  # of replacing a kernel
            kernels.impl(operator, backward, "CUDA", with_keyset=True, allow_override=True)
    return kernels  # which the cache keeps: the kernel goes when this does


@cache
def keep_masks_small() -> None:
    """Where backward makes a mask again, the compiler writes it out for each head and query: as large as the scores.

    That happens with the memory-efficient kernel, which cards before Hopper take. A mask that is stored stays a view.
    """
    from torch._inductor import ir, lowering

    operator = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
    usual: Any = lowering.maybe_layout_constraints(operator)

    def with_stored_mask(node: Any, *args: Any, **options: Any) -> Any:
        if (mask := args[4]) is not None:
            args = *args[:4], ir.TensorBox(ir.ExternKernel.realize_input(mask)), *args[5:]
        return usual(node, *args, **options)

    lowering.add_layout_constraint(operator, with_stored_mask)
    torch.compiler.config.cache_key_tag += "small masks"  # or torch would take what it compiled without this


class ManyTensors:
    """Kernels that each work on a whole list of tensors. Their names start with an underscore."""

    @staticmethod
    def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
        torch._foreach_copy_(targets, sources)

    @staticmethod
    def lerp(targets: list[Tensor], ends: list[Tensor], share: float) -> None:
        torch._foreach_lerp_(targets, ends, share)

    @staticmethod
    def norms(tensors: list[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def independent_sizes() -> AbstractContextManager:
    """Sizes that are equal when a graph is traced count as one, so it compiles again on the day that they differ."""
    return shapes.patch(use_duck_shape=False)


def redo_cheap_operations() -> AbstractContextManager:
    """A compiled block keeps each input of a product for backward, even a norm's or an activation function's output.

    In here, backward makes those again from what it keeps anyway. It never repeats a product or attention.
    """
    return partitioning.patch(ban_recompute_materialized_backward=False)


def flash_attention_of_samples(inputs: list[Tensor], ends: Tensor, longest: int, scale: float | None) -> list[Tensor]:
    """Causal attention within samples that lie one after another: its output, and the logs of its sums.

    torch 2.9 has no public name for it, and the later one may choose cuDNN, which plans again for each length.
    `inputs` are the queries, keys and values. Between the output's gradient and both results, they give the gradients.
    """
    settings = ends, ends, longest, longest, 0.0, True
    if len(inputs) == 3:
        return list(torch.ops.aten._flash_attention_forward(*inputs, *settings, False, scale=scale)[:2])
    no_dropout = ends.new_empty(2, dtype=torch.uint64), ends.new_empty(0)
    return list(torch.ops.aten._flash_attention_backward(*inputs, *settings, *no_dropout, scale=scale))


def expand_segments() -> None:
    """Let CUDA's allocator grow its segments, which leaves far less memory in fragments. A user's own settings stay.

    The public way is a variable, which torch may have read already.
    """
    if not any(map(os.getenv, ALLOCATOR_VARIABLES)):
        with warnings.catch_warnings(action="ignore"):  # its newer name is not in torch 2.9
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")


class AllocationHistory:
    """Records CUDA's allocations. torch's manual gives these private functions as the way to do that."""

    def __init__(self, most_entries: int) -> None:
        torch.cuda.memory._record_memory_history(max_entries=most_entries)

    def save_and_stop(self, path: Path) -> None:
        torch.cuda.memory._dump_snapshot(str(path))
        torch.cuda.memory._record_memory_history(enabled=None)


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts. torch's function for that is private."""
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]
