"""One data module for every family. Sample n of a run is the same whatever the layout."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, count
from typing import Any, Protocol

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from nemo.lightning.pytorch.plugins import MegatronDataSampler
from torch.utils.data import DataLoader, Dataset, default_collate

from recipes.backend.data.order import index_at
from recipes.backend.data.prefetch import prefetched
from recipes.backend.data.signals import heed_only_the_parent, sigterm_blocked
from recipes.backend.seeds import seed_for
from recipes.spec.plan import Plan

Sample = dict[str, Any]
Noise = Callable[[int], Sample]  # the random fields that a seed adds to a sample
SYNTHETIC_SAMPLES = 2**16


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


class Stream(Dataset):
    """All the samples of a run: one shuffled epoch after another, each sample with the noise of its position."""

    def __init__(self, samples: Samples, seed: int, noise: Noise = lambda seed: {}) -> None:
        self.samples, self.seed, self.noise = samples, seed, noise

    def __getitem__(self, position: int) -> Sample:
        index = index_at(position, len(self.samples), self.seed)
        return self.samples[index] | self.noise(seed_for(self.seed, "noise", position))


def collate(samples: Sequence[Sample]) -> Sample:
    """Make a batch: stack each field over the samples that have it.

    A field given as a list is concatenated instead. Tuples are listed, and so stay on the host.
    """
    fields: dict[str, list[Any]] = {}
    for sample in samples:
        for name, value in sample.items():
            fields.setdefault(name, []).append(value)
    return {name: _joined(values) for name, values in fields.items()}


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], tuple):
        return values
    return torch.cat(list(chain(*values))) if isinstance(values[0], list) else default_collate(values)


class Sampler(MegatronDataSampler):
    """Tells Megatron the sizes of a step. The samples are dealt to the ranks already."""

    def transform_dataloader(self, dataloader: Any, consumed_samples: int = 0) -> Any:
        return dataloader


class RecipeData(pl.LightningDataModule):
    """The data module of every family.

    `position` counts the samples that all ranks have taken. Set it before `fit` to go on from there.
    """

    def __init__(self, plan: Plan, make_samples: Callable[[], Samples], noise: Noise, sequence_length: int) -> None:
        super().__init__()
        self.plan, self.make_samples, self.noise = plan, make_samples, noise
        batch = plan.batch
        self.data_sampler = Sampler(sequence_length, batch.micro_batch_size, batch.global_batch_size)
        self.position = 0
        self.waited_seconds = 0.0  # by the training thread, so far
        self.batches_ahead = 2
        usual = 0 if plan.hardware.is_cpu else 4  # CPU ranks have no core to spare
        self.processes = usual if plan.data.loader_processes is None else plan.data.loader_processes

    def use_samples(self, choose: Callable[[Samples], Samples]) -> None:
        """Train on what `choose` returns when it is given the recipe's own samples."""
        usual = self.make_samples
        self.make_samples = lambda: choose(usual())

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.position = state_dict["position"]

    def train_dataloader(self) -> Iterator[Sample]:
        return self._batches(Stream(self.make_samples(), self.plan.training.seed, self.noise))

    def _batches(self, stream: Stream) -> Iterator[Sample]:
        """This rank's microbatches, without end. The data parallel ranks take turns along the stream."""
        size = self.plan.batch.micro_batch_size
        stride = size * parallel_state.get_data_parallel_world_size()
        first = self.position + size * parallel_state.get_data_parallel_rank()
        self.data_sampler.init_consumed_samples = self.position  # for the count that NeMo logs
        self.data_sampler.init_global_step = self.trainer.global_step
        loader = DataLoader(
            stream,
            batch_sampler=(range(start, start + size) for start in count(first, stride)),
            collate_fn=collate,
            num_workers=self.processes,
            multiprocessing_context="fork" if self.processes else None,  # open shards cannot be pickled
            worker_init_fn=heed_only_the_parent,
            pin_memory=not self.plan.hardware.is_cpu,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        with sigterm_blocked():
            loaded = iter(loader)
        with closing(prefetched(loaded, self.batches_ahead, f"--data {self.plan.data.path}")) as batches:
            while True:
                started = time.perf_counter()
                batch = next(batches)
                self.waited_seconds += time.perf_counter() - started
                self.position += stride
                yield batch
