"""Links between our tensors and a published model's. One set serves both import and export."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from recipes.models.transformer import Stack


def _all(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Link:
    """Says that `rows` of our tensor hold the same values as `view` of the published one."""

    theirs: str
    ours: str
    rows: Tensor | slice | None = None
    view: Callable[[Tensor], Tensor] = _all

    def part(self, ours: Tensor) -> Tensor:
        return ours if self.rows is None else ours[self.rows]


Links = Iterator[Link]


def layer(theirs: str, ours: str, rows: Tensor | slice | None = None, view: Callable = _all) -> Links:
    """The links of a layer's weight and bias. One whose tensor the published model lacks is dropped later."""
    # Transformer Engine fuses a norm into the linear layer after it.
    joint = "_" if ours.endswith("layer_norm") else "."
    yield from (Link(f"{theirs}.{kind}", f"{ours}{joint}{kind}", rows, view) for kind in ("weight", "bias"))


def layers(theirs: str, ours: str, names: Mapping[str, str]) -> Links:
    for their_name, our_name in names.items():
        yield from layer(theirs + their_name, ours + our_name)


def qkv_rows(heads: int, groups: int, size: int) -> list[Tensor]:
    """The rows of queries, of keys and of values in Megatron's joint layer.

    Megatron stores each group's queries, then its key, then its value.
    """
    rows = torch.arange((heads + 2 * groups) * size).view(groups, -1, size)
    return [part.flatten() for part in rows.split([heads // groups, 1, 1], dim=1)]


def qkv(theirs: str, ours: str, heads: int, groups: int, size: int) -> Links:
    """The links of three published layers to Megatron's joint one. `theirs` has a {} for q, k or v."""
    for letter, rows in zip("qkv", qkv_rows(heads, groups, size), strict=True):
        yield from layer(theirs.format(letter), ours, rows)


def attention(theirs: str, ours: str, stack: Stack, output: str = "o_proj") -> Links:
    sizes = stack.heads, stack.kv_groups, stack.head_size
    yield from qkv(f"{theirs}.self_attn.{{}}_proj", f"{ours}.self_attention.linear_qkv", *sizes)
    yield from layer(f"{theirs}.self_attn.{output}", f"{ours}.self_attention.linear_proj")


def norms(theirs: str, ours: str, first: str = "input_layernorm", second: str = "post_attention_layernorm") -> Links:
    yield from layer(f"{theirs}.{first}", f"{ours}.self_attention.linear_qkv.layer_norm")
    yield from layer(f"{theirs}.{second}", f"{ours}.mlp.linear_fc1.layer_norm")


def gated_mlp(theirs: str, ours: str, size: int) -> Links:
    yield from layer(f"{theirs}.gate_proj", f"{ours}.linear_fc1", slice(size))
    yield from layer(f"{theirs}.up_proj", f"{ours}.linear_fc1", slice(size, None))
    yield from layer(f"{theirs}.down_proj", f"{ours}.linear_fc2")


def plain_mlp(theirs: str, ours: str) -> Links:
    return layers(theirs, ours, {".fc1": ".linear_fc1", ".fc2": ".linear_fc2"})
