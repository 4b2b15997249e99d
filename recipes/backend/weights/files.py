"""Tiles in safetensors files. A tile's key is `KIND/NAME@SHAPE@ROW,COLUMN`."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64

from recipes.backend.weights.tiles import Tile
from recipes.files.atomic import drafted
from recipes.stored.checkpoints import Checkpoint
from recipes.stored.weights import WeightsError


def write_tensors(path: Path, tensors: Mapping[str, Tensor], checked: bool = False) -> None:
    """Write a safetensors file atomically; if `checked`, with checksums in its metadata. Raises OSError."""
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    checksums = {key: _checksum(tensor) for key, tensor in tensors.items() if checked}
    with drafted(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # the library would leave the file readable by its owner alone
        try:
            save_file(tensors, draft, {"format": "pt", **checksums})
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(int(number[1]), os.strerror(int(number[1]))) if number else error from None
        draft.chmod(mode)


def _checksum(tensor: Tensor) -> str:
    return xxh3_64(tensor.flatten().view(torch.uint8).numpy()).hexdigest()  # this form lets other threads run


def key_of(kind: str, tile: Tile) -> str:
    return f"{kind}/{tile.name}@{','.join(map(str, tile.shape))}@{tile.row},{tile.column}"


class StoredTiles:
    """Reads any tile of a checkpoint from the tiles that it was saved in. The files are mapped, not loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.holders: dict[str, list[int]] = checkpoint.holders
        self._unverified: dict[int, tuple[Path, str]] = {}  # by the id of a stored tile, its file and its checksum
        self._tiles_of_rank = cache(self._open)
        self._thread = ThreadPoolExecutor(1)

    def names(self, kind: str) -> list[str]:
        return [key.partition("/")[2] for key in self.holders if key.startswith(f"{kind}/")]

    def fill(self, kind: str, tile: Tile) -> None:
        filled = 0
        for stored in self._tiles(kind, tile.name):
            if stored.shape != tile.shape:
                raise WeightsError(f"{self.checkpoint.path} has {tile.name} as {stored.shape}, not {tile.shape}")
            if shared := tile.overlap(stored.row, stored.column, *stored.values.shape):
                verified = self._thread.submit(self._verify, stored)  # beside the copy, which takes longer
                filled += tile.window(*shared).copy_(stored.window(*shared)).numel()
                verified.result()
        if filled != tile.values.numel():
            raise WeightsError(f"{self.checkpoint.path} does not hold each value of {kind}/{tile.name} once")

    def whole(self, kind: str, name: str) -> Tensor:
        first = self._tiles(kind, name)[0]
        tensor = torch.empty(first.shape, dtype=first.values.dtype)
        self.fill(kind, Tile.whole(name, tensor))
        return tensor

    def _verify(self, tile: Tile) -> None:
        """Each tile is verified when it is first read. The earliest checkpoints have no checksums."""
        file, checksum = self._unverified.pop(id(tile), (None, None))
        if file and _checksum(tile.values) != checksum:
            raise _damaged(file, f"{tile.name} is not what was saved")

    def _tiles(self, kind: str, name: str) -> list[Tile]:
        if (key := f"{kind}/{name}") not in self.holders:
            raise WeightsError(f"{self.checkpoint.path} lacks {key}")
        return [tile for rank in self.holders[key] for tile in self._tiles_of_rank(rank)[key]]

    def _open(self, rank: int) -> dict[str, list[Tile]]:
        path, tiles = self.checkpoint.file(rank), dict[str, list[Tile]]()
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise _damaged(path, str(error)) from None
        checksums = file.metadata() or {}
        for key in file.offset_keys():
            name, *numbers = key.split("@")
            shape, (row, column) = (tuple(int(each) for each in text.split(",") if each) for text in numbers)
            tiles.setdefault(name, []).append(tile := Tile(name, shape, row, column, file.get_tensor(key)))
            if key in checksums:
                self._unverified[id(tile)] = path, checksums[key]
        return tiles


def _damaged(file: Path, what: str) -> WeightsError:
    return WeightsError(f"{file} is damaged: {what}; copy it again, or name an earlier folder in {file.parents[1]}")
