"""Shards in safetensors files. A shard's key is `KIND/NAME@SHAPE@ROW,COLUMN`."""

import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64

from recipes.backend.weights.shards import Shard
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


def key_of(kind: str, shard: Shard) -> str:
    return f"{kind}/{shard.name}@{','.join(map(str, shard.shape))}@{shard.row},{shard.column}"


class StoredShards:
    """Reads any shard of a checkpoint from the shards that it was saved in. The files are mapped, not loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.holders: dict[str, list[int]] = checkpoint.holders
        self._unverified: dict[int, tuple[Path, str]] = {}  # by the id of a stored shard, its file and its checksum
        self._shards_of_rank = cache(self._open)
        self._thread = ThreadPoolExecutor(1)

    def names(self, kind: str) -> list[str]:
        return [key.partition("/")[2] for key in self.holders if key.startswith(f"{kind}/")]

    def fill(self, kind: str, shard: Shard) -> None:
        filled = 0
        for stored in self._shards(kind, shard.name):
            if stored.shape != shard.shape:
                raise WeightsError(f"{self.checkpoint.path} has {shard.name} as {stored.shape}, not {shard.shape}")
            if shared := shard.overlap(stored.row, stored.column, *stored.values.shape):
                verified = self._thread.submit(self._verify, stored)  # beside the copy, which takes longer
                filled += shard.window(*shared).copy_(stored.window(*shared)).numel()
                verified.result()
        if filled != shard.values.numel():
            raise WeightsError(f"{self.checkpoint.path} does not hold each value of {kind}/{shard.name} once")

    def fill_all(self, kind: str, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self.fill(kind, shard)

    def whole(self, kind: str, name: str) -> Tensor:
        first = self._shards(kind, name)[0]
        tensor = torch.empty(first.shape, dtype=first.values.dtype)
        self.fill(kind, Shard.whole(name, tensor))
        return tensor

    def _verify(self, shard: Shard) -> None:
        """Each shard is verified when it is first read. The earliest checkpoints have no checksums."""
        file, checksum = self._unverified.pop(id(shard), (None, None))
        if file and _checksum(shard.values) != checksum:
            raise _damaged(file, f"{shard.name} is not what was saved")

    def _shards(self, kind: str, name: str) -> list[Shard]:
        if (key := f"{kind}/{name}") not in self.holders:
            raise WeightsError(f"{self.checkpoint.path} lacks {key}")
        return [shard for rank in self.holders[key] for shard in self._shards_of_rank(rank)[key]]

    def _open(self, rank: int) -> dict[str, list[Shard]]:
        path, shards = self.checkpoint.file(rank), dict[str, list[Shard]]()
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise _damaged(path, str(error)) from None
        checksums = file.metadata() or {}
        for key in file.offset_keys():
            name, *numbers = key.split("@")
            shape, (row, column) = (tuple(int(each) for each in text.split(",") if each) for text in numbers)
            shards.setdefault(name, []).append(shard := Shard(name, shape, row, column, file.get_tensor(key)))
            if key in checksums:
                self._unverified[id(shard)] = path, checksums[key]
        return shards


def _damaged(file: Path, what: str) -> WeightsError:
    return WeightsError(f"{file} is damaged: {what}; copy it again, or name an earlier folder in {file.parents[1]}")
