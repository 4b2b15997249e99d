"""What prefetch and a cache save, and how reading grows with the set. On one CPU rank."""

import argparse
import io
import os
import statistics
import sys
import tarfile
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.parquet
import skimage.data
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from recipes import flux
from recipes.api.recipe import Recipe
from tests.ranks import on_ranks

WARM_UP, STEPS = 3, 15
SMALL = {"height": 16, "width": 16, "text_length": 2}
SHARD = 500
LOOSE = "folder of images"
MOST_WAIT, MOST_GROWTH, MOST_TIME_RATIO = 0.01, 2e5, 13


def recipe_of(**options: Any) -> Recipe:
    return flux.pretrain_recipe("tiny", num_gpus=1, max_steps=WARM_UP + STEPS, **options)


class Slowed:
    def __init__(self, samples: Any, seconds: float) -> None:
        self.samples, self.seconds = samples, seconds

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return self.samples[index]


def train(recipe: Recipe, delay: float = 0.0, prefetch: bool = True) -> tuple[float, float]:
    """The median step, and the share of all steps that was spent waiting. Loading a step takes `delay` longer."""
    from lightning.pytorch.callbacks import LambdaCallback

    model, data, trainer, _ = recipe.build()
    data.make_samples = lambda: Slowed(model.samples(), delay / recipe.batch.global_batch_size)
    if not prefetch:
        data.batches_ahead = 0
    marks = []
    mark = LambdaCallback(on_train_batch_end=lambda *_: marks.append((time.perf_counter(), data.waited_seconds)))
    trainer.callbacks.append(mark)
    trainer.fit(model, data)
    seconds, waited = numpy.diff(marks[WARM_UP - 1 :], axis=0).T
    return statistics.median(seconds), waited.sum() / seconds.sum()


def prepare(recipe: Recipe, out: Path, format: str = "safetensors") -> None:
    from recipes.backend.prepare import prepare

    prepare(recipe, lambda step: None, str(out), format, SHARD)


def one_epoch(recipe: Recipe) -> tuple[float, int]:
    """The seconds to open a set and load all of it, shuffled; and the peak bytes to open it and load 500 samples."""
    from recipes.backend.data.captioned import CaptionedSamples
    from recipes.backend.data.module import Stream

    def load(most: int) -> None:
        stream = Stream(CaptionedSamples(recipe), seed=0)
        for position in range(min(len(stream.samples), most)):
            stream[position]

    started = time.perf_counter()
    load(sys.maxsize)
    seconds = time.perf_counter() - started
    # A forked rank has free heap enough to hide any growth of its resident size, so allocations are counted instead.
    tracemalloc.start()
    load(SHARD)
    return seconds, tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory()


def write_sets(folder: Path, count: int) -> dict[str, Path]:
    """Features in four formats, and images. Without its manifest, a cache of TFRecords is read as anyone's is."""
    shapes = recipe_of(**SMALL).architecture.feature_shapes(recipe_of(**SMALL).data)
    row = {name: numpy.ones(shape, numpy.float32) for name, shape in shapes.items()}
    sets = {name: folder / name for name in ("cache", "TFRecord", "WebDataset", "Parquet", LOOSE)}
    for name in ("WebDataset", "Parquet", LOOSE):
        sets[name].mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", (16, 16)).save(sets[LOOSE] / f"{number}.png")
        (sets[LOOSE] / f"{number}.txt").write_text("black")
    for shard in range(count // SHARD):
        table = pyarrow.Table.from_pylist([{name: array.tolist() for name, array in row.items()}] * SHARD)
        pyarrow.parquet.write_table(table, sets["Parquet"] / f"{shard}.parquet", row_group_size=100)
        with tarfile.open(sets["WebDataset"] / f"{shard}.tar", "w") as archive:
            for number in range(SHARD):
                for name, array in row.items():
                    numpy.save(saved := io.BytesIO(), array)
                    member = tarfile.TarInfo(f"{number}.{name}.npy")
                    member.size = saved.tell()
                    archive.addfile(member, io.BytesIO(saved.getvalue()))
    on_ranks(1, prepare, recipe_of(data=sets["WebDataset"], **SMALL), sets["cache"])
    on_ranks(1, prepare, recipe_of(data=sets["cache"], **SMALL), sets["TFRecord"], "tfrecord")
    (sets["TFRecord"] / "manifest.json").unlink()
    return sets


def overlap(folder: Path) -> bool:
    photos = folder / "photos"
    photos.mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        Image.fromarray(getattr(skimage.data, name)()).save(photos / f"{name}.png")
        (photos / f"{name}.txt").write_text(name)
    size = {"height": 128, "width": 128}
    on_ranks(1, prepare, recipe_of(data=photos, **size), folder / "cache")
    raw, cached = recipe_of(data=photos, **size), recipe_of(data=folder / "cache", **size)
    runs = {"cache": on_ranks(1, train, cached)[0], "folder, encoded at every step": on_ranks(1, train, raw)[0]}
    step = runs["cache"][0]
    runs["cache, slowed by half a step, no prefetch"] = on_ranks(1, train, cached, step / 2, False)[0]
    runs["cache, slowed by half a step"] = slowed = on_ranks(1, train, cached, step / 2)[0]
    print("| data | step (CPU) | against the first | data wait |\n" + "| --- " * 4 + "|")
    for name, (seconds, wait) in runs.items():
        print(f"| {name} | {seconds:.3f} s | {seconds / step:.2f} | {wait:.2%} |")
    return slowed[1] < MOST_WAIT


def growth(folder: Path, count: int) -> bool:
    small, large, met = write_sets(folder / "small", count), write_sets(folder / "large", 10 * count), True
    print(
        f"| format | epoch of {count:,} (CPU) | of {10 * count:,} | ratio | peak memory | at ten times |\n"
        + "| --- " * 6
        + "|"
    )
    for name in small:
        (short, less), (long, more) = (
            on_ranks(1, one_epoch, recipe_of(data=each[name], **SMALL))[0] for each in (small, large)
        )
        times = f"{short:.2f} s | {long:.2f} s | {long / short:.1f}"
        print(f"| {name} | {times} | {less / 1e6:.2f} MB | {more / 1e6:.2f} MB |")
        met &= long / short < MOST_TIME_RATIO and more - less < MOST_GROWTH
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000, help=f"in the smaller set; a multiple of {SHARD}")
    count = parser.parse_args().samples
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/indexes"
        met = overlap(Path(folder))
        print()
        return int(not (growth(Path(folder), count) and met))


if __name__ == "__main__":
    sys.exit(main())
