"""What a fix costs its user. Least is a change that keeps both the devices and what the run learns."""

from math import log2
from typing import Any

from recipes.estimate.peak import fits
from recipes.spec.faults import Change
from recipes.spec.plan import Plan

SAME_LOSSES, OTHER_LOSSES, OTHER_DEVICES, OTHER_RUN = 1, 4, 8, 16
COSTS = {
    "gpu_memory_gb": OTHER_LOSSES,
    "gpus_per_node": OTHER_DEVICES - 1,
    "num_gpus": OTHER_DEVICES,
    "gpu": OTHER_RUN,
    "model": OTHER_RUN,
    "rehearse": OTHER_RUN,
}


def cost_of_change(change: Change, plan: Plan | None) -> float:
    """The cost of its options. Among the values of one, the nearest costs least, and fewer devices less than more."""
    total, settings, methods = 0.0, plan.settings if plan else {}, plan.affecting("method") if plan else {}
    for name, value in change.items():
        total += COSTS.get(name, SAME_LOSSES if name in methods else OTHER_LOSSES)
        before: Any = settings.get(name)
        if all(type(each) in (int, float) and each > 0 for each in (value, before)):
            total += min(abs(log2(value / before)), 9) / 20 + (name == "num_gpus" and value > before) / 2
    return total


def cost_of_result(plan: Plan) -> float:
    """What a change brings with it: a number of devices that follows the layout, and a peak that does not fit."""
    return (SAME_LOSSES if plan.implied_by("num_gpus") else 0) + (0 if fits(plan) else OTHER_LOSSES)
