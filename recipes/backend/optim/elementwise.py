"""A torch optimizer of the user's choice, in AdamW's place. Its state lives in AdamW's, and so is sharded and saved."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor

from recipes.spec.faults import refusal


class OwnOptimizer:
    def __init__(self, kind: type[torch.optim.Optimizer], options: dict[str, Any], decays: bool) -> None:
        self.kind, self.options = kind, options
        if taken := options.keys() & {"lr", "weight_decay"}:
            raise refusal("customize", f"the plan sets the optimizer's {min(taken)}", "give --lr and --weight-decay")
        if decays and "weight_decay" not in signature(kind).parameters:
            raise refusal("customize", f"{kind.__name__} has no weight decay", "--weight-decay 0")
        self.moments: list[str] = []
        self.step: Any = None  # its count of steps at 0, if it keeps one
        self._learn_state()

    def over(self, weights: list[Tensor], moments: list[list[Tensor]], steps: int) -> torch.optim.Optimizer:
        """An optimizer of flat weights that has taken `steps`, with its state in `moments`."""
        optimizer = self._make(weights)
        for index, weight in enumerate(weights):
            optimizer.state[weight] = {name: kind[index] for name, kind in zip(self.moments, moments, strict=False)}
            if self.step is not None:
                optimizer.state[weight]["step"] = self.step + steps
        return optimizer

    def update(self, optimizer: torch.optim.Optimizer, gradients: list[Tensor], settings: dict[str, Any]) -> None:
        (group,) = optimizer.param_groups
        group.update({name: settings[name] for name in ("lr", "weight_decay") if name in group})
        for weight, gradient in zip(group["params"], gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    def _make(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        return self.kind(weights, **{"lr": 0.1} | self.options)

    def _learn_state(self) -> None:
        """Find what it keeps by a trial step, and refuse it unless the same step comes from zeroed moments."""
        alone, ours, trial = torch.ones(3), torch.ones(3), {"lr": 0.1, "weight_decay": 0.0}
        optimizer = self._make([alone])
        self.update(optimizer, [torch.arange(3.0)], trial)
        state = dict(optimizer.state[alone])
        self.step = state.pop("step") * 0 if "step" in state else None
        self.moments = [name for name, value in state.items() if value is not None]
        if len(self.moments) <= 2 and all(
            torch.is_tensor(state[name]) and state[name].shape == (3,) for name in self.moments
        ):
            self.update(self.over([ours], [[torch.zeros(3)], [torch.zeros(3)]], 0), [torch.arange(3.0)], trial)
        if not torch.allclose(alone, ours):
            message = f"a checkpoint cannot hold the state of {self.kind.__name__}: {', '.join(state)}"
            raise refusal("customize", message, "use one with at most two tensors of a weight's shape, that start at 0")
