"""The share of a checkpoint's load that goes to verifying it: from the disk, and from the page cache."""

import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from recipes import llm
from recipes.backend.weights.files import StoredShards, key_of, write_tensors
from recipes.backend.weights.shards import WEIGHT, Shard
from recipes.stored.checkpoints import Checkpoint

TENSORS, SHAPE, REPEATS, TARGET = 16, (4096, 4096), 7, 0.1


def saved(run: Path, tiles: list[Shard], checked: bool) -> Checkpoint:
    (checkpoint := Checkpoint.at(run, 1)).path.mkdir(parents=True)
    write_tensors(checkpoint.file(0), {key_of(WEIGHT, tile): tile.values for tile in tiles}, checked)
    checkpoint.complete(llm.pretrain_recipe("tiny", num_gpus=1), step=1)
    return checkpoint


def seconds(checkpoint: Checkpoint, tiles: list[Shard], from_disk: bool) -> float:
    gc.collect()  # pages that an earlier load still maps would stay in the cache
    with open(checkpoint.file(0), "rb") as file:
        if from_disk:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, stored = time.perf_counter(), StoredShards(checkpoint)
    for tile in tiles:
        stored.fill(WEIGHT, tile)
    return time.perf_counter() - start


def main() -> int:
    torch.set_num_threads(1)
    tiles, shares = [Shard.whole(f"layer{index}", torch.randn(SHAPE)) for index in range(TENSORS)], {}
    print("| 1 GiB, from | seconds (CPU rank) | without checksums | their share | range |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory(dir=".") as home:  # /tmp may be in memory
        both = [saved(Path(home, str(checked)), tiles, checked) for checked in (True, False)]
        for source in ("the disk", "the page cache"):
            rounds = [[seconds(each, tiles, source == "the disk") for each in both] for _ in range(REPEATS)]
            with_them, without = map(statistics.median, zip(*rounds, strict=True))
            each = [1 - plain / checked for checked, plain in rounds]
            shares[source], spread = statistics.median(each), f"{min(each):.0%} to {max(each):.0%}"
            print(f"| {source} | {with_them:.2f} | {without:.2f} | {shares[source]:.0%} | {spread} |")
    return int(shares["the disk"] > TARGET)


if __name__ == "__main__":
    sys.exit(main())
