"""Applies all rules. Those that read files or need the estimate are here. None imports torch."""

from dataclasses import replace

from recipes.checks import (  # noqa: F401
    adapters,
    batch,
    captioned,
    environment,
    memory,
    presets,
    resuming,
    samples,
    sampling,
    text,
    weights,
)
from recipes.files.memo import from_memory
from recipes.resolving.defaults import revised
from recipes.spec.faults import Fault, Fix
from recipes.spec.fixes import any_of
from recipes.spec.plan import Plan
from recipes.spec.rules import RULES, broken_rules


def faults_of(plan: Plan, read_files: bool = True, read_samples: bool = True) -> list[Fault]:
    """Every fault of the plan.

    Turn `read_files` off where its paths are those of another machine, and `read_samples` to leave --data unread.
    """
    rules = [rule for rule in RULES if rule.refuses and (read_files or not rule.reads_files)]
    return [fault for rule in rules if read_samples or not rule.reads_samples for fault in rule.apply(plan)]


def warnings_of(plan: Plan) -> list[Fault]:
    return [_with_tried_fix(plan, fault) for rule in RULES if not rule.refuses for fault in rule.apply(plan)]


def _with_tried_fix(plan: Plan, warning: Fault) -> Fault:
    """The warning without those of its changes that would be refused."""
    if not isinstance(fix := warning.fix, Fix) or not fix.changes:
        return warning
    with from_memory():
        known = broken_rules(plan, "state-fits")
        sound = [change for change in fix.changes if broken_rules(revised(plan, change), "state-fits") <= known]
    if len(sound) == len(fix.changes):
        return warning
    return replace(warning, fix=any_of(sound, plan.settings) | fix.advice or "none was found that passes the checks")
