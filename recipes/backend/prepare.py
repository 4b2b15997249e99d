"""One rank of `megarecipes prepare`: encodes its share of the shards that a cache still lacks."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from recipes.backend import stack
from recipes.backend.data.captioned import DTYPES
from recipes.backend.data.module import Sample, collate
from recipes.backend.data.prefetch import to_device
from recipes.backend.models.base import make_model
from recipes.datasets.cache import MANIFEST, Cache, Manifest, conflicts, settings_of, source_digest
from recipes.datasets.features import SIZE
from recipes.datasets.formats.example import example_of
from recipes.datasets.formats.safetensors import CHECKSUMS, checksum
from recipes.datasets.formats.tfrecord import framed
from recipes.datasets.index.stamps import files_below
from recipes.datasets.records import Tensor
from recipes.datasets.views import Joined
from recipes.files.access import are_public
from recipes.files.atomic import write_once
from recipes.files.text import DataError
from recipes.models.denoiser import DenoiserPlan

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def prepare(
    plan: DenoiserPlan, record_step: Callable[[dict[str, Any]], None], out: str, format: str, shard_size: int
) -> None:
    """Encode this rank's share of the missing shards, and wait until the cache is whole.

    A shard's bytes depend on neither the rank nor the run that writes it.
    """
    stack.prepare(plan)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo", timeout=timedelta(days=7))  # after a resume, some ranks have much less to do
    folder, model = Path(out), make_model(plan)
    samples: Any = model.samples()
    source_path, facts = plan.data.location, list[Any]([None, None])
    if dist.get_rank() == 0:
        files = files_below(source_path) if source_path.is_dir() else [source_path]
        facts = [source_digest(source_path), are_public(files)]
    dist.broadcast_object_list(facts)
    digest, is_public = facts
    if not is_public:
        os.umask(0o077)  # a cache is no more readable than its source
    layout: dict[str, Any] = {"source_digest": digest, "format": format, "shard_size": shard_size}
    counts = {"samples": len(samples), "skipped": samples.items.skipped}
    members = dict(sorted(samples.buckets.members.items())) if samples.buckets else {}
    order = Joined(list(members.values())) if members else range(len(samples))
    buckets = [[*samples.media.sizes[bucket], len(places)] for bucket, places in members.items()]
    records = samples.media.records
    source = records.manifest if isinstance(records, Cache) else plan.data
    reading: dict[str, Any] = {"trigger": source.trigger, "buckets": buckets}
    reading["has_repeats"] = (
        records.manifest.has_repeats if isinstance(records, Cache) else records.distinct < len(records)
    )
    manifest = Manifest(**settings_of(plan) | layout | counts | reading)
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        write_once(folder / MANIFEST, manifest.as_bytes)
        for message, fix, *_ in conflicts(folder, plan, layout | counts):  # with a job that was there first
            raise DataError(message, fix)
    dist.barrier()

    def shard_bytes(shard: int) -> bytes:
        indices, size, rows = manifest.indices(shard), plan.batch.micro_batch_size, []
        for start in range(0, len(indices), size):
            batch = model.with_features(
                to_device(collate([samples[order[each]] for each in indices[start : start + size]]))
            )
            features = {name: batch[name].cpu() for name in (*manifest.features, SIZE)}
            rows += [{name: value[row] for name, value in features.items()} for row in range(len(features[SIZE]))]
        return _tfrecord(rows) if format == "tfrecord" else _safetensors(rows)

    progress = _Progress(folder, manifest, record_step)
    for wait in (False, True):  # a shard that another job is writing is passed over at first
        for shard in range(dist.get_rank(), manifest.shards, dist.get_world_size()):
            progress.report()
            write_once(folder / manifest.name(shard), partial(shard_bytes, shard), wait)
    others = dist.barrier(async_op=True)
    while not others.is_completed():
        progress.report()
        time.sleep(0.05)
    others.wait()
    progress.report(now=True)
    dist.destroy_process_group()


class _Progress:
    """Records how many samples the cache holds.

    Rank 0 counts the shards in the folder, whichever rank or job wrote them.
    """

    def __init__(self, folder: Path, manifest: Manifest, record: Callable[[dict[str, Any]], None]) -> None:
        self.folder, self.manifest, self.record = folder, manifest, record
        self.reports, self.done, self.due = 0, -1, 0.0

    def report(self, now: bool = False) -> None:
        if dist.get_rank() == 0 and (now or time.monotonic() >= self.due):
            manifest, self.due = self.manifest, time.monotonic() + 1
            done = manifest.samples - sum(len(manifest.indices(shard)) for shard in manifest.missing(self.folder))
            if done != self.done:
                self.reports, self.done = self.reports + 1, done
                counts = {"done": done, "samples": manifest.samples, "skipped": manifest.skipped}
                self.record({"step": self.reports, "time": time.time(), **counts})


def _stored(row: Sample) -> dict[str, Tensor]:
    return {
        name: Tensor(DTYPE_NAMES[value.dtype], tuple(value.shape), value.flatten().view(torch.uint8).numpy().tobytes())
        for name, value in row.items()
    }


def _tfrecord(rows: list[Sample]) -> bytes:
    return b"".join(framed(example_of(_stored(row))) for row in rows)


def _safetensors(rows: list[Sample]) -> bytes:
    return safetensors.torch.save(collate(rows) | {CHECKSUMS: torch.tensor([checksum(_stored(row)) for row in rows])})
