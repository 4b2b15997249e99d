"""Direct preference optimization (Rafailov et al., 2023). A sample has two rows: its chosen and rejected answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from torch import Tensor, distributed, nn

from recipes.backend.callbacks.start import Start
from recipes.backend.data.module import Sample, Samples, collate
from recipes.backend.device import own_device, sent
from recipes.backend.forward_only import evaluating, masked_mean
from recipes.backend.transforms.lora import ADAPTERS
from recipes.files.text import DataError
from recipes.models.transformer import padded_length

KEYS, VALUES = "reference.pairs", "reference.log_probabilities"  # among a checkpoint's spare tensors


class Dpo(pl.Callback):
    """Under LoRA, the reference is the model with its adapters off. Otherwise it is measured before the first step."""

    def __init__(self, model: Any, start: Start) -> None:
        self.model, self.plan, self.start, model.objective = model, model.plan, start, self
        self.reference: dict[int, Any] = {}  # of both answers, by the pair's key
        self.is_measuring = False

    def on_train_start(self, trainer: pl.Trainer, *args: Any) -> None:
        self.totals = torch.zeros(2, device=own_device())
        for parent in self.model.modules():  # as in TRL: the reference would not drop the same values
            for layer in () if isinstance(parent, ADAPTERS) else parent.children():
                if isinstance(layer, nn.Dropout):
                    layer.p = 0.0
        if self.plan.tuning.finetune == "lora":
            return
        spare = self.start.spare
        if not trainer.global_step:
            parts = [
                trainer.datamodule.make_samples(),
                *([self.model.samples(True)] if self.plan.data.is_validated else []),
            ]
            found = {key: value for part in parts for key, value in self._measured(part).items()}
            spare[KEYS], spare[VALUES] = torch.tensor(list(found)), torch.tensor(list(found.values()))
        if KEYS in spare:
            self.reference = dict(zip(spare[KEYS].tolist(), spare[VALUES].tolist(), strict=True))

    def losses(self, batch: Sample) -> Tensor:
        """One for each pair."""
        if "key" not in batch:  # a prompt to reply to
            return self.model.forward_step(batch)
        keys = [key for (key,) in batch["key"]]
        reference = None if self.is_measuring else self._reference(batch, keys)
        own = self._log_probabilities(batch)
        batch["loss_mask"] = own.new_ones(len(own))
        if reference is None:
            self.reference |= zip(keys, own, strict=True)
            return own[:, 0]
        chosen, rejected = (self.plan.data.dpo_beta * (own - reference)).unbind(1)
        if torch.is_grad_enabled():
            self.totals += torch.stack([(chosen - rejected).sum(), (chosen > rejected).sum()]).detach()
        return -nn.functional.logsigmoid(chosen - rejected)

    def step_metrics(self) -> dict[str, Tensor]:
        margin, accuracy = self.totals / (self.plan.batch.global_batch_size * self.plan.parallelism.tp)
        self.totals.zero_()
        return {"reward_margin": margin, "reward_accuracy": accuracy}

    def indices(self, samples: Samples) -> range:
        """Of the pairs whose reference is measured."""
        return range(len(samples))

    def stored(self, key: int) -> list[float]:
        if key not in self.reference:
            raise DataError(
                "--data has pairs that the run did not start with", "export the model, and start anew from that"
            )
        return self.reference[key]

    def _log_probabilities(self, batch: Sample) -> Tensor:
        """Of each whole answer, as [pair, 2]."""
        rows = {
            name: batch[name].reshape(-1, batch[name].shape[-1])
            for name in ("tokens", "labels", "loss_mask", "trained")
        }
        return -(self.model.forward_step(rows) * rows["loss_mask"]).sum(1).view(-1, 2)

    def _reference(self, batch: Sample, keys: list[int]) -> Tensor:
        if self.plan.tuning.finetune != "lora":
            return sent(torch.tensor(list(map(self.stored, keys))))
        with torch.no_grad(), _without_adapters(self.model):
            return self._log_probabilities(batch)

    def _measured(self, samples: Samples) -> dict[int, list[float]]:
        """The data parallel ranks share the work. All take as many turns, for FSDP's sake."""
        group, indices = parallel_state.get_data_parallel_group(), self.indices(samples)

        def batch_at(turn: int) -> tuple[Sample, bool]:
            sample = samples[indices[(turn * group.size() + group.rank()) % len(indices)]]
            return collate([sample], lambda longest: padded_length(self.plan, longest)), True

        self.is_measuring, self.reference = True, {}
        with evaluating([self.model]):
            masked_mean([self.model], batch_at, -(-len(indices) // group.size()), 1)
        self.is_measuring = False
        own = dict(zip(self.reference, torch.stack(list(self.reference.values())).tolist(), strict=True))
        by_rank: list[Any] = [None] * group.size()
        distributed.all_gather_object(by_rank, own, group)
        return {key: value for each in by_rank for key, value in each.items()}


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    adapters = [each for each in model.modules() if isinstance(each, ADAPTERS)]
    for each in adapters:
        each.strength = 0
    yield
    for each in adapters:
        each.strength = 1
