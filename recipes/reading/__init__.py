"""One pass over --data, to learn what a run makes of it. It is imported only when there is data."""

from dataclasses import replace
from typing import Any

from recipes.datasets.held_out import validation_plan
from recipes.datasets.summary import Summary, remember
from recipes.reading import captioned, text
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError
from recipes.spec.plan import Plan


def summarize(plan: Plan[Any, Any], held_out: bool = False) -> Summary:
    """Raises RecipeError for data that cannot be trained on."""
    return (captioned if isinstance(plan.data, Captioned) else text).summarize(plan, held_out)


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
