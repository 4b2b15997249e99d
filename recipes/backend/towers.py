"""A tower: a part of a network, such as its vision encoder, that is frozen, adapted or recomputed as a whole."""

from collections.abc import Iterator
from typing import Any

from torch import nn


class Tower:
    def __init__(self, name: str, root: nn.Module, block_types: tuple[type, ...]) -> None:
        self.name, self.root = name, root
        self.blocks = list(_outermost(root, block_types))
        # The blocks that have been wrapped for each purpose.
        self.recomputed: set[nn.Module] = set()
        self.offloaded: set[nn.Module] = set()
        self.swapped: set[nn.Module] = set()
        self.compiled: dict[nn.Module, Any] = {}


def _outermost(module: nn.Module, types: tuple[type, ...]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, types):
            yield child
        else:
            yield from _outermost(child, types)
