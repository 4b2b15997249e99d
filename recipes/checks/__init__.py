"""The rules, grouped by subject. None of them imports torch."""

from recipes.checks import (  # noqa: F401
    batch,
    captioned,
    communication,
    custom,
    environment,
    hardware,
    kernels,
    layout,
    lora,
    memory,
    records,
    samples,
    sampling,
    saving,
    sharding,
    text,
    training,
)
from recipes.checks.registry import RULES
from recipes.spec.faults import Fault
from recipes.spec.plan import Plan


def faults_of(plan: Plan, read_files: bool = True) -> list[Fault]:
    """Every fault of the plan. Turn `read_files` off where its paths are those of another machine."""
    rules = [rule for rule in RULES if rule.refuses and (read_files or not rule.reads_files)]
    return [fault for rule in rules for fault in rule.apply(plan)]


def warnings_of(plan: Plan) -> list[Fault]:
    return [fault for rule in RULES if not rule.refuses for fault in rule.apply(plan)]
