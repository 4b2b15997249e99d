"""What a process does before it forks ranks, and what each of them does first."""

import os

import torch

from recipes.spec.plan import Plan


def can_fork(plan: Plan) -> bool:
    """Whether a process forked from this one can use the plan's device. It cannot if an import has started CUDA."""
    # A library may start the driver without torch's knowledge, so only a trial can tell.
    if (pid := os.fork()) == 0:
        try:
            torch.ones(1, device="cpu" if plan.hardware.is_cpu else "cuda").sum().item()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
