"""A torch optimizer of the user's choice. Trial steps show whether it can work on flat shards."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor

from recipes.backend.optim.adamw import AdamW, Step
from recipes.backend.optim.shares import Share
from recipes.backend.optim.whole import WholeMatrices, stepped
from recipes.backend.weights.shards import MOMENTS
from recipes.spec.faults import refusal

TRIAL = {"lr": 0.1, "weight_decay": 0.0}
TRIAL_STEPS = 3


class Elementwise(AdamW):
    """One that works value by value, from a state of zeros. Its state takes the place of AdamW's moments."""

    def __init__(self, kind: Any, options: dict[str, Any], first: dict[str, Any]) -> None:
        """`first` is its state after one step."""
        self.kind, self.options, self.name = kind, options, kind.__name__.lower()
        self.count = first["step"] * 0 if "step" in first else None
        self.names = [name for name, value in first.items() if value is not None and name != "step"]

    def state_of(self, moments: list[Tensor], steps: int) -> dict[str, Any]:
        count = {} if self.count is None else {"step": self.count + steps}
        return dict(zip(self.names, moments, strict=False)) | count

    def update(self, shares: list[Share], step: Step) -> None:
        states = [self.state_of([share.state[kind] for kind in MOMENTS], step.number - 1) for share in shares]
        gradients = [share.gradient.float() / step.divisor for share in shares]
        stepped(self.kind, self.options, [share.master for share in shares], gradients, states, shares[0].settings)


def own_rule(kind: Any, options: dict[str, Any], decays: bool, offloads: bool) -> AdamW:
    if taken := options.keys() & {"lr", "weight_decay"}:
        raise refusal("customize", f"the plan sets the optimizer's {min(taken)}", "give --lr and --weight-decay")
    if decays and "weight_decay" not in signature(kind).parameters:
        raise refusal("customize", f"{kind.__name__} has no weight decay", "--weight-decay 0")
    gradients = torch.randn(TRIAL_STEPS, 2, 4, 6, generator=torch.Generator().manual_seed(0))
    wanted, apart = torch.ones(2, 4, 6), torch.ones(2, 4, 6)
    optimizer = kind(weights := list(wanted), **{"lr": TRIAL["lr"]} | options)
    optimizer.param_groups[0].update({name: TRIAL[name] for name in TRIAL if name in optimizer.defaults})
    states: list[Any] = [{}, {}]
    for step in gradients:
        for index, weight in enumerate(weights):
            weight.grad = step[index].clone()
            (states[index],) = stepped(kind, options, [apart[index]], [step[index].clone()], [states[index]], TRIAL)
        optimizer.step()
    if not torch.allclose(wanted, apart):
        message = f"{kind.__name__} shares a state between its parameters, which are spread over the ranks"
        raise refusal("customize", message, "use one that updates each parameter by itself")
    try:
        (first,) = stepped(kind, options, [torch.ones(3)], [torch.ones(3)], [{}], TRIAL)
    except ValueError:  # it takes no vectors
        return WholeMatrices(kind, options, only_matrices=True, offloads=offloads)
    rule, flat, moments = Elementwise(kind, options, first), torch.ones(48), list(torch.zeros(2, 48))
    if len(rule.names) <= len(MOMENTS) and all(getattr(first[name], "shape", None) == (3,) for name in rule.names):
        for number, step in enumerate(gradients):
            stepped(kind, options, [flat], [step.flatten().clone()], [rule.state_of(moments, number)], TRIAL)
    return rule if torch.allclose(wanted.flatten(), flat) else WholeMatrices(kind, options, False, offloads)
