"""AdamW, and what any other rule of updating overrides."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from recipes.backend.optim.shares import Share
from recipes.backend.patches.torch import ManyTensors
from recipes.backend.weights.files import StoredShards
from recipes.backend.weights.shards import MOMENTS, Shard
from recipes.estimate.state import UPDATE_BATCH


class Step(NamedTuple):
    number: int  # from 1
    rate: float
    divisor: Tensor  # of the gradients; it averages and clips them
    batch: int  # the index of the one in hand


class AdamW:
    """One fused kernel scales, clips and updates."""

    name = "adamw"
    stored: StoredShards | None = None  # the checkpoint that the run resumes from

    def takes(self, share: Share) -> bool:
        """Whether this rule suits the parameter. Plain AdamW updates those that it does not."""
        return True

    def batches(self, shares: list[Share]) -> list[list[Share]]:
        """The shares in the groups that `update` takes."""
        batches: dict[tuple[int, int], list[Share]] = {}
        values = 0
        for share in shares:
            batches.setdefault((id(share.settings), values // UPDATE_BATCH), []).append(share)
            values += len(share.weight)
        return list(batches.values())

    def start(self, share: Share, step: int) -> dict[str, Tensor]:
        """A share's state on the device: that of a checkpoint, or else the first."""
        moments = {kind: torch.zeros_like(share.weight, dtype=torch.float32) for kind in MOMENTS}
        if self.stored:
            for kind, values in moments.items():
                self.stored.fill_all(kind, share.shards(values))
        return moments | {"step": moments[MOMENTS[0]].new_full((), step)}

    def saved(self, shares: list[Share]) -> Iterator[tuple[str, Shard]]:
        """What this rank saves of their state, with its kind."""
        for share in (each for each in shares if each.is_unique):
            for kind in MOMENTS:
                yield from ((kind, shard) for shard in share.shards(self.moment(share, kind)))

    def moment(self, share: Share, kind: str) -> Tensor:
        """In fp32, which checkpoints hold whatever the rule."""
        return share.state[kind]

    def update(self, shares: list[Share], step: Step) -> None:
        """Update the master weights of a batch."""
        group = shares[0].settings
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        means, squares, steps = ([share.state[kind] for share in shares] for kind in (*MOMENTS, "step"))
        masters, gradients = [share.master for share in shares], [share.gradient for share in shares]
        if any(each.dtype != torch.float32 for each in gradients):
            narrow, gradients = gradients, [torch.empty_like(each) for each in masters]
            ManyTensors.copy(gradients, narrow)
        adamw(masters, gradients, means, squares, [], steps, fused=True, grad_scale=step.divisor, **settings)
