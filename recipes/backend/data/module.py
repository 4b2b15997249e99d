"""One data module for every family. Sample n of a run is the same whatever the layout."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, count
from typing import Any, Protocol

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from nemo.lightning.pytorch.plugins import MegatronDataSampler
from torch.utils.data import DataLoader, Dataset, default_collate

from recipes.backend.data.padding import StepLengths, padded
from recipes.backend.data.prefetch import Prefetcher
from recipes.backend.data.signals import heed_only_the_parent, sigterm_blocked
from recipes.datasets.mixture import Mixture
from recipes.datasets.order import BucketOrder, index_at
from recipes.datasets.text.sequences import pads_by_step
from recipes.estimate.host import loader_processes
from recipes.estimate.passes import microbatches
from recipes.files.text import DataError
from recipes.models.transformer import padded_length
from recipes.spec.data import Text
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for
from recipes.stored.stopping import data_wait

Sample = dict[str, Any]
Noise = Callable[[int, Sample], Sample]  # the random fields that a seed adds to a sample
SYNTHETIC_SAMPLES = 2**16


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...


class Stream(Dataset):
    """All the samples of a run: one shuffled epoch after another, each sample with the noise of its position."""

    def __init__(
        self, samples: Samples, seed: int, noise: Noise = lambda *_: {}, order: BucketOrder | None = None
    ) -> None:
        self.samples, self.seed, self.noise = samples, seed, noise
        usual = samples.index_at if isinstance(samples, Mixture) else partial(index_at, count=len(samples))
        self.order: Callable[[int], int] = order or partial(usual, seed=seed)
        self.length_at: StepLengths | None = None  # where all samples of a step are padded to one length

    def __getitem__(self, position: int) -> Sample:
        sample = self.samples[self.order(position)]
        sample = padded(sample, self.length_at(position)) if self.length_at else sample
        return sample | self.noise(seed_for(self.seed, "noise", position), sample)


def collate(samples: Sequence[Sample], length_for: Callable[[int], int] = lambda longest: longest) -> Sample:
    """Make a batch: stack each field over the samples that have it, with text padded to one length.

    A field given as a list is concatenated instead. Tuples are listed, and so stay on the host.
    """
    if "tokens" in samples[0]:
        length = length_for(max(sample["tokens"].shape[-1] for sample in samples))
        samples = [padded(sample, length) for sample in samples]
    if masks := [sample["mask"] for sample in samples if "mask" in sample]:
        samples = [{"mask": torch.ones_like(masks[0])} | sample for sample in samples]
    fields: dict[str, list[Any]] = {}
    for sample in samples:
        for name, value in sample.items():
            fields.setdefault(name, []).append(value)
    batch = {name: _joined(values) for name, values in fields.items()}
    # The host's own copy of the mask, by which the loss leaves tokens out without asking the device.
    return batch | {"trained": batch["loss_mask"].numpy() != 0} if "lengths" in batch else batch


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], tuple):
        return values
    if isinstance(values[0], list):
        items = list(chain(*values))
        return torch.cat(items) if isinstance(items[0], torch.Tensor) else items
    return default_collate(values)


class Sampler(MegatronDataSampler):
    """Tells Megatron the sizes of a step. The samples are dealt to the ranks already."""

    next_length: Callable[[], int] | None = None

    def on_megatron_step_start(self, step: Any) -> Any:
        if self.next_length:
            self.seq_len = self.next_length()
        return super().on_megatron_step_start(step)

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
        self.epoch_size: int | None = None  # in samples, where they are not synthetic
        self.waited_seconds = 0.0  # by the training thread, so far
        self.taken: Counter[str] = Counter()  # this rank's samples and tokens so far, where samples have `lengths`
        self.batches_ahead = 2  # on the device
        self.prefetcher: Prefetcher | None = None
        self.processes = loader_processes(plan)

    def use_samples(self, choose: Callable[[Samples], Samples]) -> None:
        """Train on what `choose` returns when it is given the recipe's own samples."""
        usual = self.make_samples
        self.make_samples = lambda: choose(usual())

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.position = state_dict["position"]

    def next_fault(self) -> BaseException | None:
        """Wait for this rank's batches of the next step. Returns the error of one that cannot be loaded."""
        with data_wait:
            fault = self.prefetcher.fault_within(microbatches(self.plan)) if self.prefetcher else None
            self.waited_seconds += data_wait.seconds()
        return fault

    def train_dataloader(self) -> Iterator[Sample]:
        samples, seed, batch = self.make_samples(), self.plan.training.seed, self.plan.batch.global_batch_size
        order, self.epoch_size = None, len(samples) if self.plan.data.path else None
        if getattr(self.plan.data, "buckets", False):
            if not hasattr(samples, "buckets"):
                raise DataError("under --buckets, samples of your own need `buckets`: a number for each, by its shape")
            order = BucketOrder(samples.buckets, batch, seed)
            self.position += -self.position % batch  # a resumed run may have had another batch
        stream = Stream(samples, seed, self.noise, order)
        plan: Plan[Any, Any] = self.plan
        if isinstance(plan.data, Text) and pads_by_step(plan):
            stream.length_at = length_at = StepLengths(
                plan, getattr(samples, "lengths", None), stream.order, self.position
            )
            self.data_sampler.next_length = lambda: length_at(self.position)
        return self._batches(stream)

    def _batches(self, stream: Stream) -> Iterator[Sample]:
        """This rank's microbatches, without end. The data parallel ranks take turns along the stream."""
        plan: Plan[Any, Any] = self.plan
        size = plan.batch.micro_batch_size
        stride = size * parallel_state.get_data_parallel_world_size()
        first = self.position + size * parallel_state.get_data_parallel_rank()
        self.data_sampler.init_consumed_samples = self.position  # for the count that NeMo logs
        self.data_sampler.init_global_step = self.trainer.global_step
        loader = DataLoader(
            stream,
            batch_sampler=(range(start, start + size) for start in count(first, stride)),
            collate_fn=partial(collate, length_for=partial(padded_length, plan))
            if isinstance(plan.data, Text)
            else collate,
            num_workers=self.processes,
            multiprocessing_context="fork" if self.processes else None,  # open shards cannot be pickled
            worker_init_fn=heed_only_the_parent,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator(),  # or it would draw from the global one
        )
        with sigterm_blocked():
            loaded = iter(loader)
        # A run that saves loads a whole step ahead, so that it can still save if that step's data has a fault.
        on_host = microbatches(plan) if plan.saving.save else 0
        self.prefetcher = Prefetcher(loaded, self.batches_ahead, on_host, f"--data {plan.data.path}")
        with closing(self.prefetcher) as batches:
            while True:
                with data_wait:
                    batch = next(batches)
                    self.waited_seconds += data_wait.seconds()
                self.position += stride
                for lengths in batch.get("lengths", ()):
                    self.taken.update(samples=len(lengths), tokens=sum(lengths))
                yield batch
