"""An optimizer of torch's that needs whole matrices, such as Muon, or that has a state of any other form.

Each matrix has one owner among the ranks of its pipeline stage. The owner collects the weight and the gradient, runs
the optimizer, keeps its state, and sends the new weight back. The owners of one batch all work at the same time.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, distributed

from recipes.backend.optim.adamw import AdamW, Step
from recipes.backend.optim.shares import Share
from recipes.backend.weights.shards import OWN_STATE, Shard

State = dict[str, Any]


def stepped(
    kind: Any,
    options: dict[str, Any],
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[State],
    settings: dict[str, Any],
) -> list[State]:
    """Take one step of a new optimizer from these states, which are empty at first. Returns the new states."""
    optimizer = kind(weights, **{"lr": 0.1} | options)
    (group,) = optimizer.param_groups
    group.update({name: settings[name] for name in ("lr", "weight_decay") if name in group})
    for weight, gradient, state in zip(weights, gradients, states, strict=True):
        weight.grad = gradient
        optimizer.state[weight].update(state)
    optimizer.step()
    optimizer.zero_grad()
    return [optimizer.state[weight] for weight in weights]


class WholeMatrices(AdamW):
    def __init__(self, kind: Any, options: dict[str, Any], only_matrices: bool, offloads: bool) -> None:
        """With `only_matrices`, it takes those of the blocks, and leaves embeddings and vectors to AdamW."""
        self.kind, self.options, self.only_matrices, self.offloads = kind, options, only_matrices, offloads
        self.name = kind.__name__.lower()
        self.states: dict[str, State] = {}  # of the matrices that this rank owns

    def takes(self, share: Share) -> bool:
        return not self.only_matrices or (share.is_in_block and len(share.metadata.shape) == 2)

    def batches(self, shares: list[Share]) -> list[list[Share]]:
        """A batch has one matrix for each rank. Every rank has every batch, also one of which it holds nothing."""
        self.group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        held = [(shard.name, shard.shape, share) for share in shares for shard in share.shards(share.weight)]
        by_rank: list[Any] = [None] * self.group.size()
        own = {name: (shape, share.settings["weight_decay"]) for name, shape, share in held}
        distributed.all_gather_object(by_rank, own, self.group)
        self.matrices = {name: facts for each in by_rank for name, facts in each.items()}
        # The experts of one parameter stay in one batch. Batches of like sizes keep their owners equally busy.
        sets: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.matrices, key=lambda name: (self.matrices[name][0], name)):
            sets[re.sub(r"(?<=\.experts)\.\d+", "", name)].append(name)
        self.names: list[list[str]] = []
        for names in sets.values():
            if not self.names or len(self.names[-1]) >= self.group.size():
                self.names.append([])
            self.names[-1] += names
        return [
            list(dict.fromkeys(share for name, _, share in held if name in names)) for names in map(set, self.names)
        ]

    def start(self, share: Share, step: int) -> dict[str, Tensor]:
        return {}

    def saved(self, shares: list[Share]) -> Iterator[tuple[str, Shard]]:
        for name, state in self.states.items():
            torch.save(state, file := io.BytesIO())
            yield OWN_STATE, Shard.whole(name, torch.frombuffer(file.getbuffer(), dtype=torch.uint8))

    def update(self, shares: list[Share], step: Step) -> None:
        names, size = self.names[step.batch], self.group.size()
        for first in range(0, len(names), size):
            self._update(names[first : first + size], shares, step.divisor, step.rate)

    def _update(self, names: list[str], shares: list[Share], divisor: Tensor, rate: float) -> None:
        """Update one matrix on each rank."""
        for owner, name in enumerate(names):
            both = divisor.new_zeros(2, *self.matrices[name][0])
            for share in (each for each in shares if each.is_unique):
                for whole, values in zip(both, (share.master, share.gradient), strict=True):
                    for shard in (each for each in share.shards(values) if each.name == name):
                        Shard.whole(name, whole).take(shard)
            distributed.reduce(both, group=self.group, group_dst=owner)
            if owner == self.group.rank():
                own = name, both[0], both[1].div_(divisor)
        if self.group.rank() < len(names):
            self._step(*own, rate)
        for owner, name in enumerate(names):
            whole = own[1] if owner == self.group.rank() else divisor.new_empty(self.matrices[name][0])
            distributed.broadcast(whole, group=self.group, group_src=owner)
            for shard in (each for share in shares for each in share.shards(share.master) if each.name == name):
                shard.take(Shard.whole(name, whole))

    def _step(self, name: str, weight: Tensor, gradient: Tensor, rate: float) -> None:
        if self.stored and name not in self.states:
            file = io.BytesIO(self.stored.whole(OWN_STATE, name).numpy().tobytes())
            self.states[name] = torch.load(file, "cpu", weights_only=True)
        settings = {"lr": rate, "weight_decay": self.matrices[name][1]}
        state = _moved(self.states.get(name, {}), weight.device)
        (state,) = stepped(self.kind, self.options, [weight], [gradient], [state], settings)
        self.states[name] = _moved(state, "cpu") if self.offloads else state


def _moved(state: Any, device: Any) -> Any:
    """Counts of steps stay where they are."""
    if isinstance(state, dict):
        return {key: _moved(value, device) for key, value in state.items()}
    if isinstance(state, list):
        return [_moved(value, device) for value in state]
    return state.to(device, non_blocking=True) if torch.is_tensor(state) and state.ndim else state
