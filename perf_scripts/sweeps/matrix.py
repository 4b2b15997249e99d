"""The matrix of a sweep: its axes, from flags or a file, and their combinations."""

import csv
from collections.abc import Iterable
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from recipes.spec.faults import refusal, shown
from recipes.spec.yaml import plain_key

MOST_CELLS = 1000
UNSET = "unset"
Axis = tuple[str, list[Any]]  # a key of a config, and its values as text; None for unset


def axis_of_flag(text: str) -> Axis:
    """Parse an axis such as `tp=1,2`. A switch alone stands for off and on."""
    key, equals, values = text.partition("=")
    return _axis(key, _split(values) if equals else ["off", "on"])


def axes_of_file(matrix: Any, path: Path) -> list[Axis]:
    if not isinstance(matrix, dict) or not matrix:
        raise refusal("sweep", f"{path} has no matrix of options", "write `matrix: {tp: [1, 2], fsdp: [off, on]}`")
    axes = []
    for key, values in matrix.items():
        if isinstance(values, dict):  # a section of --help
            axes += axes_of_file({f"{key}.{inner}": each for inner, each in values.items()}, path)
        else:
            axes.append(_axis(key, values if isinstance(values, list) else _split(values or "")))
    return axes


def combinations(axes: list[Axis]) -> list[dict[str, Any]]:
    keys = [key for key, _ in axes]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise refusal("repeated", f"the sweep varies {twice[0]} twice", "list all its values in one place")
    if (count := prod(len(values) for _, values in axes)) > MOST_CELLS:
        raise refusal("sweep", f"the matrix has {count:,} cells, and the limit is {MOST_CELLS:,}", "vary less at once")
    return [dict(zip(keys, values, strict=True)) for values in product(*(values for _, values in axes))]


def name_of(settings: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        return UNSET if value is None else ",".join(map(str, value)) or "none" if isinstance(value, list) else value

    return " ".join(f"{key.replace('_', '-')}={text(value)}" for key, value in settings.items())


def _split(text: str) -> list[str]:
    """Split at the commas outside double quotes."""
    return [value.strip() for value in next(csv.reader([" ".join(text[:100_000].splitlines())], skipinitialspace=True))]


def _axis(key: str, values: Iterable[Any]) -> Axis:
    listed = [None if isinstance(each, str) and each.lower() == UNSET else each for each in values if each != ""]
    if not listed or not plain_key(key):
        raise refusal(
            "sweep", f"{shown(key)} is not an option with values to try", "write it as tp=1,2, or `tp: [1, 2]`"
        )
    return plain_key(key), listed
