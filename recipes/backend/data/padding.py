"""Padding text to the length of its batch."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch.nn.functional import pad

from recipes.models.transformer import LanguagePlan, padded_length

PADDED = ("tokens", "labels", "loss_mask")


def padded(sample: dict[str, Any], length: int) -> dict[str, Any]:
    return sample | {name: pad(sample[name], (0, length - sample[name].shape[-1])) for name in PADDED if name in sample}


class StepLengths:
    """The length that the samples of a step are padded to, known before any of them is loaded."""

    def __init__(
        self, plan: LanguagePlan, lengths: Sequence[int] | None, order: Callable[[int], int], first_position: int
    ) -> None:
        """`lengths` is None for a user's own samples, which are padded to --seq-length."""
        self.plan, self.lengths, self.order, self.first_position = plan, lengths, order, first_position
        self._from = lru_cache(maxsize=8)(self._of_step_from)

    def __call__(self, position: int) -> int:
        return self._from(position - (position - self.first_position) % self.plan.batch.global_batch_size)

    def _of_step_from(self, start: int) -> int:
        plan, lengths = self.plan, self.lengths
        if not lengths:
            return plan.data.seq_length
        positions = range(start, start + plan.batch.global_batch_size)
        return padded_length(plan, max(lengths[self.order(each)] for each in positions))
