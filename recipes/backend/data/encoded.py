"""--encode-once: all samples are encoded before the model is built, so the GPU never holds it beside the encoders."""

import gc
import hashlib
import shutil
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import safetensors.torch
import torch
from torch import distributed

from recipes.backend.data.module import Sample, collate
from recipes.backend.data.prefetch import to_device
from recipes.datasets.features import SIZE
from recipes.datasets.held_out import validation_plan
from recipes.files.access import PRIVATE_FOLDER
from recipes.files.atomic import write_bytes
from recipes.reading.fingerprint import fingerprint

FOLDER = "encoded"
NO_CAPTION = "no-caption.safetensors"  # the embeddings that stand for a caption that is dropped


class EncodedSamples:
    """The samples of `originals`, in their order and buckets, as features from a file for each."""

    def __init__(self, originals: Any, folder: Path) -> None:
        self.originals, self.folder = originals, folder
        self.buckets = getattr(originals, "buckets", ())

    def __len__(self) -> int:
        return len(self.originals)

    def __getitem__(self, index: int) -> Sample:
        features = safetensors.torch.load_file(self.file(index))
        return features | {"size": tuple(features["size"].tolist()), "caption": "encoded"}

    def file(self, index: int) -> Path:
        return self.folder / f"{index}.safetensors"

    def share(self) -> range:
        """The samples that this rank encodes."""
        return range(distributed.get_rank(), len(self), distributed.get_world_size())

    def encode(self, model: Any) -> None:
        """Write the files of this rank's share that an earlier start of the job has not."""
        self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        for index in self.share():
            if not self.file(index).exists():
                write_bytes(self.file(index), safetensors.torch.save(_features(model, self.originals[index])), True)


class EncodeOnce(pl.Callback):
    def __init__(self, model: Any, run: Path) -> None:
        self.model, self.plan, self.home = model, model.plan, run / FOLDER
        self.meanwhile: Callable[[], None] = lambda: None  # other work for the encoders, while they are loaded
        model.encoded = self

    def samples(self, originals: Any, held_out: bool) -> Any:
        if parts := getattr(originals, "parts", None):  # a mixture, which keeps its order
            originals.parts = [self._of(part, held_out, number) for number, part in enumerate(parts)]
            return originals
        return self._of(originals, held_out, 0)

    def without_caption(self) -> Sample:
        return safetensors.torch.load_file(self.folder / NO_CAPTION)

    def setup(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        plan, hosts = self.plan, distributed.new_group(backend="gloo", timeout=timedelta(days=7))
        names = [self._name() if trainer.is_global_zero else ""]
        distributed.broadcast_object_list(names, group=hosts)
        self.folder = self.home / names[0]
        self.home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        for held_out in (False, True) if plan.data.is_validated else (False,):
            samples = self.model.samples(held_out)
            for part in (parts := getattr(samples, "parts", [samples])):
                part.encode(self.model)
            if plan.data.caption_dropout and not held_out and trainer.local_rank == 0:
                features = _features(self.model, parts[0].originals[0] | {"caption": ""})
                text = {name: value for name, value in features.items() if "prompt" in name}
                write_bytes(self.folder / NO_CAPTION, safetensors.torch.save(text))
        self.meanwhile()
        vars(self.model).pop("encode", None)  # which holds the encoders
        gc.collect()
        torch.cuda.empty_cache()
        distributed.barrier(hosts)

    def teardown(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        """The features are large, and only a requeued job would use them again."""
        if trainer.global_step in (trainer.max_steps, self.plan.saving.stop_after):
            distributed.barrier()
            if trainer.is_global_zero:
                shutil.rmtree(self.home, ignore_errors=True)

    def _of(self, originals: Any, held_out: bool, source: int) -> EncodedSamples:
        return EncodedSamples(originals, self.folder / f"{'held-out' if held_out else 'train'}-{source}")

    def _name(self) -> str:
        """A name that changes with whatever the features depend on."""
        plan = self.plan
        contents = [fingerprint(each, afresh=False) for each in (plan, validation_plan(plan))]
        facts = contents, plan.data, plan.architecture, plan.training.precision
        return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def _features(model: Any, sample: Sample) -> Sample:
    batch = model.with_features(to_device(collate([sample])))
    kept = (*model.plan.architecture.feature_shapes(model.plan.data), SIZE, *batch.keys() & {"mask"})
    return {name: batch[name][0].cpu().contiguous() for name in kept} | {"size": torch.tensor(sample["size"])}
