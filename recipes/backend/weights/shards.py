"""Shards: the unit in which weights are saved and loaded, whatever the layout that holds them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from torch import Tensor

# The kinds of tensor. A spare one belongs to a published model, and takes no part in training.
WEIGHT, MOMENTS, AVERAGE, SPARE, RANDOM = "weight", ("exp_avg", "exp_avg_sq"), "average", "spare", "random"
OWN_STATE = "own_state"  # all that an optimizer of whole matrices keeps for one, as the bytes of `torch.save`


@dataclass(frozen=True)
class Shard:
    """A rectangle of a whole tensor, seen as a matrix of its first axis by all the others."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    row: int
    column: int
    values: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Shard":
        return cls(name, tuple(tensor.shape), 0, 0, tensor.reshape(tensor.shape[0] if tensor.ndim else 1, -1))

    def window(self, rows: slice, columns: slice) -> Tensor:
        """Its values at these rows and columns of the whole tensor."""
        return self.values[
            rows.start - self.row : rows.stop - self.row, columns.start - self.column : columns.stop - self.column
        ]

    def take(self, other: "Shard") -> None:
        """Copy the values that another shard has of the same places."""
        if shared := self.overlap(other.row, other.column, *other.values.shape):
            self.window(*shared).copy_(other.window(*shared))

    def overlap(self, row: int, column: int, height: int, width: int) -> tuple[slice, slice] | None:
        rows = slice(max(self.row, row), min(self.row + self.values.shape[0], row + height))
        columns = slice(max(self.column, column), min(self.column + self.values.shape[1], column + width))
        return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


@dataclass(frozen=True)
class ShardMetadata:
    """Where a rank's parameter lies in the whole tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    local_shape: tuple[int, ...]
    rows: tuple[int, ...]  # the first row of each of its equal pieces
    column: int
    is_duplicate: bool  # of the parameter of another tensor parallel rank
    is_replica: bool  # of the parameter of another data parallel rank

    def shards(self, values: Tensor, start: int = 0) -> Iterator[Shard]:
        """Cut `values` into shards, as views.

        They are the flattened parameter's elements from `start` on, as optimizers shard it.
        """
        width, height = prod(self.local_shape[1:]), self.local_shape[0] // len(self.rows)
        while len(values):
            row, column = divmod(start, width)
            piece, within = divmod(row, height)
            span = min(width - column, len(values))
            count = min(len(values) // width, height - within) if span == width else 1
            shard, values, start = values[: count * span], values[count * span :], start + count * span
            yield Shard(self.name, self.shape, self.rows[piece] + within, self.column + column, shard.view(count, span))


@dataclass(frozen=True)
class StackedMetadata:
    """The places of equal tensors that lie one after another in a single parameter."""

    places: tuple[ShardMetadata, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places[0].shape

    @property
    def is_duplicate(self) -> bool:
        return self.places[0].is_duplicate

    @property
    def is_replica(self) -> bool:
        return self.places[0].is_replica

    def shards(self, values: Tensor, start: int = 0) -> Iterator[Shard]:
        size = prod(self.places[0].local_shape)
        while len(values):
            index, within = divmod(start, size)
            yield from self.places[index].shards(values[: size - within], within)
            values, start = values[size - within :], start + size - within
