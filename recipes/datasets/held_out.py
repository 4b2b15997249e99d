"""The samples that are kept out of training, for validation."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from recipes.datasets.order import index_at
from recipes.spec.data import Data
from recipes.spec.faults import plural, refusal
from recipes.spec.plan import P

if TYPE_CHECKING:
    from recipes.datasets.records import RecordSource


def validation_plan(plan: P) -> P:
    """The plan whose --data has the held-out samples."""
    data = plan.data
    return (
        replace(plan, data=replace(data, path=data.val_data, val_data=None, val_fraction=None))
        if data.val_data
        else plan
    )


def chosen(records: "RecordSource", good: Iterable[int], data: Data, held_out: bool) -> Iterator[int]:
    """The places in `good` of the records to train on, or else of those to validate on, each once.

    The choice does not follow --seed, so that runs can be compared. A repeat goes where its original does.
    """
    count, is_empty = records.distinct, True
    is_held = bytearray(count) if data.val_fraction else bytearray([held_out]) * count
    for number in range(max(round(data.val_fraction * count), 1) if data.val_fraction else 0):
        is_held[index_at(number, count, 0)] = True
    for place, index in enumerate(good):
        if (index < count and is_held[index]) if held_out else not is_held[records.original(index)]:
            is_empty = False
            yield place
    if is_empty and data.val_fraction:
        message = f"--val-fraction {data.val_fraction:g} of {plural(count, 'sample')} leaves none"
        raise refusal(
            "data", f"{message} to {'validate' if held_out else 'train'} on", "give another fraction, or --val-data"
        )


def token_span(count: int, data: Data, held_out: bool) -> slice:
    """The same for a file of tokens, whose end is held out."""
    border = count - max(round(data.val_fraction * count), 2) if data.val_fraction else count
    return slice(border, count) if held_out and data.val_fraction else slice(0, border)
