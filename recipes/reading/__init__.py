"""One pass over --data, to learn what a run makes of it. It is imported only when there is data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.datasets.held_out import validation_plan
from recipes.datasets.index.store import copied_to
from recipes.datasets.mixture import source_plans
from recipes.datasets.summary import Summary, remember
from recipes.files.text import DataError
from recipes.reading import captioned, fingerprint, text
from recipes.reading.mixture import combined
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan

_examined: set[tuple[object, object]] = set()  # the data that was read on this machine, and for which architecture


def summarize(plan: Plan[Any, Any], held_out: bool = False, exact: bool = False) -> Summary:
    """With `exact`, each chat of a large set is measured too. Raises RecipeError for data that cannot be trained on."""
    if len(plan.data.sources) < 2:
        try:
            if isinstance(plan.data, Captioned):
                return captioned.summarize(plan, held_out)
            return text.summarize(plan, held_out, exact)
        except DataError as error:  # a file has changed, or an index is damaged
            raise refusal("data", error.message, error.fix or "correct or remove it") from None
    parts, faults = [], []
    for each in source_plans(plan):
        try:
            parts.append(summarize(each, held_out, exact))
        except RecipeError as error:
            faults += [replace(fault, message=f"in {each.data.path}, {fault.message}") for fault in error.faults]
    if faults:
        raise RecipeError(faults)
    return combined(plan, parts)


def examine(plan: Plan[Any, Any]) -> None:
    """Read --data and --val-data, and remember their summary."""
    remember(plan.data, Summary())
    summary = summarize(plan)
    if summary.sequences:
        summary.epochs = plan.training.max_steps * plan.batch.global_batch_size / summary.sequences
    if plan.data.val_data:
        try:
            held_out = summarize(validation_plan(plan), held_out=True)
        except RecipeError as error:
            raise RecipeError(
                replace(each, message=f"in --val-data, {each.message}") for each in error.faults
            ) from None
        summary.validation_samples = held_out.samples or 0
        summary.notes += [(f"in --val-data, {message}", fix, *rest) for message, fix, *rest in held_out.notes]
    remember(plan.data, summary)
    _examined.add((plan.data, plan.architecture))


def hand_over(plan: Plan[Any, Any], run: Path) -> None:
    """Put the indexes that a run's ranks will map in its folder, if its data has been checked on this machine."""
    if (plan.data, plan.architecture) not in _examined:
        return
    with copied_to(run):
        summarize(plan).for_ranks()
        if plan.data.val_data:
            summarize(validation_plan(plan), held_out=True).for_ranks()
        if plan.saving.save:
            fingerprint.fingerprint(plan)
