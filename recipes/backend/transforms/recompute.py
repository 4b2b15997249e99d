"""Recomputing activations in the backward pass, for the blocks of any tower.

Megatron's own settings reach only its `TransformerBlock`, and only through configs that NeMo does not pass on. This
wraps `forward`, inside the hooks that FSDP puts on a block, so the weights are gathered by the time it runs again.
"""

from functools import cache
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from recipes.backend.towers import Tower
from recipes.spec.features.memory import Memory

# The attribute names that Megatron, diffusers and transformers give each kind of module.
MODULE_NAMES = {
    "core_attn": ("core_attention", "attn1", "attn2", "self_attn", "attn", "attention", "linear_attn", "mixer"),
    "mlp": ("mlp", "context_mlp", "ff", "ffn", "feed_forward", "block_sparse_moe", "ff_context", "img_mlp", "txt_mlp"),
}


def recompute(tower: Tower, memory: Memory) -> None:
    names = [name for kind in memory.recompute_modules for name in MODULE_NAMES[kind]]
    for block in tower.blocks[: memory.recompute_layers]:
        chosen = [module for path, module in block.named_modules() if path.rpartition(".")[2] in names]
        for module in [block] if memory.recompute == "full" else chosen:
            kind: Any = type(module)
            module.__class__ = recomputing(kind)
            tower.recomputed.add(block)


@cache
def recomputing(kind: Any) -> type:
    """A subclass that recomputes. A wrapper on each module would make torch compile each block anew."""
    usual = kind.forward  # torch's compiler cannot look a method up on diffusers' classes

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # checkpoint saves positional tensors through autograd, and merely holds on to keyword ones.
        positional, names = len(args), list(kwargs)

        def run(*values: Any) -> Any:
            return usual(self, *values[:positional], **dict(zip(names, values[positional:], strict=True)))

        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)

    return type(f"Recomputed{kind.__name__}", (kind,), {"forward": forward})
