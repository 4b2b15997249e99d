"""Tiles in safetensors files. A tile's key is `KIND/NAME@SHAPE@ROW,COLUMN`."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from recipes.backend.weights.tiles import Tile
from recipes.files.atomic import drafted
from recipes.stored.checkpoints import INDEX, Checkpoint
from recipes.stored.weights import WeightsError


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file atomically. Raises OSError."""
    with drafted(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # the library would leave the file readable by its owner alone
        try:
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, draft, {"format": "pt"})
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(int(number[1]), os.strerror(int(number[1]))) if number else error from None
        draft.chmod(mode)


def key_of(kind: str, tile: Tile) -> str:
    return f"{kind}/{tile.name}@{','.join(map(str, tile.shape))}@{tile.row},{tile.column}"


class StoredTiles:
    """Reads any tile of a checkpoint from the tiles that it was saved in. The files are mapped, not loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.holders: dict[str, list[int]] = json.loads((checkpoint.path / INDEX).read_bytes())
        self._tiles_of_rank = cache(self._open)

    def names(self, kind: str) -> list[str]:
        return [key.partition("/")[2] for key in self.holders if key.startswith(f"{kind}/")]

    def fill(self, kind: str, tile: Tile) -> None:
        filled = 0
        for stored in self._tiles(kind, tile.name):
            if stored.shape != tile.shape:
                raise WeightsError(f"{self.checkpoint.path} has {tile.name} as {stored.shape}, not {tile.shape}")
            if shared := tile.overlap(stored.row, stored.column, *stored.values.shape):
                filled += tile.window(*shared).copy_(stored.window(*shared)).numel()
        if filled != tile.values.numel():
            raise WeightsError(f"{self.checkpoint.path} does not hold each value of {kind}/{tile.name} once")

    def whole(self, kind: str, name: str) -> Tensor:
        first = self._tiles(kind, name)[0]
        tensor = torch.empty(first.shape, dtype=first.values.dtype)
        self.fill(kind, Tile.whole(name, tensor))
        return tensor

    def _tiles(self, kind: str, name: str) -> list[Tile]:
        if (key := f"{kind}/{name}") not in self.holders:
            raise WeightsError(f"{self.checkpoint.path} lacks {key}")
        return [tile for rank in self.holders[key] for tile in self._tiles_of_rank(rank)[key]]

    def _open(self, rank: int) -> dict[str, list[Tile]]:
        file, tiles = safe_open(self.checkpoint.file(rank), "pt"), dict[str, list[Tile]]()
        for key in file.offset_keys():
            name, *numbers = key.split("@")
            shape, (row, column) = (tuple(map(int, text.split(","))) for text in numbers)
            tiles.setdefault(name, []).append(Tile(name, shape, row, column, file.get_tensor(key)))
        return tiles
