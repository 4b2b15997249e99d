"""Recomputing activations in the backward pass, for the blocks of any tower.

Megatron's own settings reach only its `TransformerBlock`, and only through configs that NeMo does not pass on. This
wraps `forward`, inside the hooks that FSDP puts on a block, so the weights are gathered by the time it runs again.
"""

import re
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from recipes.backend.towers import Tower
from recipes.spec.features.memory import Memory

# The attribute names that Megatron, diffusers and transformers give each kind of module.
MODULE_NAMES = {
    "core_attn": ("core_attention", "attn1", "attn2", "self_attn", "attn", "attention", "linear_attn", "mixer"),
    "mlp": ("mlp", "context_mlp", "ff", "ffn", "feed_forward", "block_sparse_moe", "ff_context", "img_mlp", "txt_mlp"),
}
# The operators whose results a recomputed block may keep, by patterns of their names.
ATTENTION = r"scaled_dot_product|megarecipes\.attend"
PRODUCTS = r"mm\.|convolution|megarecipes\.\w+_linear"
KEPT = {"all-but-attention": ATTENTION, "cheap": f"{ATTENTION}|{PRODUCTS}|wait_tensor"}  # the last ends a collective


def recompute(tower: Tower, memory: Memory) -> None:
    names = [name for kind in memory.recompute_modules for name in MODULE_NAMES[kind]]
    for block in tower.blocks[: memory.recompute_layers]:
        chosen = [module for path, module in block.named_modules() if path.rpartition(".")[2] in names]
        for module in chosen if memory.recompute in ("none", "selective") else [block]:
            kind: Any = type(module)
            module.__class__ = recomputing(kind, KEPT.get(memory.recompute))
            tower.recomputed.add(block)


def _policy(kept: str, context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    # With MUST_SAVE, torch would keep a result even where backward needs only a later one.
    return CheckpointPolicy.PREFER_SAVE if re.search(kept, str(operator)) else CheckpointPolicy.PREFER_RECOMPUTE


@cache
def recomputing(kind: Any, kept: str | None = None) -> type:
    """A subclass that recomputes. A wrapper on each module would make torch compile each block anew."""
    usual = kind.forward  # torch's compiler cannot look a method up on diffusers' classes
    options = {"context_fn": partial(create_selective_checkpoint_contexts, partial(_policy, kept))} if kept else {}

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # checkpoint saves positional tensors through autograd, and merely holds on to keyword ones.
        positional, names = len(args), list(kwargs)

        def run(*values: Any) -> Any:
            return usual(self, *values[:positional], **dict(zip(names, values[positional:], strict=True)))

        # Uncompiled layers write into their results, so a block that is not compiled keeps none.
        keeping = options if torch.compiler.is_compiling() else {}
        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False, **keeping)

    return type(f"Recomputed{kind.__name__}", (kind,), {"forward": forward})
