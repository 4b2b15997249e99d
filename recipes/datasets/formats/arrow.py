"""Parquet files, and the Arrow files of a Hugging Face dataset on disk."""

import contextlib
import json
import os
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow

from recipes.datasets.files import Flaw, lower_keys
from recipes.datasets.formats.parquet import ERRORS, Group, groups_of, rows_of
from recipes.datasets.index.stamps import digest_of
from recipes.datasets.records import REPLACE, Record, RecordSource, Tensor
from recipes.files.text import DataError, read_text
from recipes.spec.faults import refusal, some

LISTS = (pyarrow.ListArray, pyarrow.LargeListArray, pyarrow.FixedSizeListArray)


def saved_dataset(folder: Path, most_shards: int | None = None) -> "Tables":
    """Open a folder that Hugging Face's `save_to_disk` wrote. Of several splits, it opens the one called train."""
    try:
        if os.path.exists(listing := folder / "dataset_dict.json"):
            splits = json.loads(read_text(listing))["splits"]
            if "train" not in splits:
                raise refusal("data", f"{folder} has no train split, but {some(splits)}", "name that split's folder")
            folder /= "train"
        names = [each["filename"] for each in json.loads(read_text(folder / "state.json"))["_data_files"]]
        records = Tables([folder / name for name in names][:most_shards])
        records.files = [*records.files, listing, folder / "state.json", folder / "dataset_info.json"]
        return records
    except (DataError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise refusal("data", f"{folder} is not a whole Hugging Face dataset: {error}", "save it again") from None


class Tables(RecordSource):
    """The rows of Parquet or Arrow files. An Arrow file is mapped, and Parquet is read from a copy if `copies`."""

    def __init__(self, shards: Sequence[Path], copies: bool = True) -> None:
        self.files, self.state = shards, digest_of(shards)
        self.groups: list[Group] = []
        self.batches: dict[int, pyarrow.RecordBatch] = {}  # of Arrow files, by group
        self.unreadable: dict[int, str] = {}  # a file that does not open counts as one bad record
        for shard in shards:
            try:
                self.groups += groups_of(shard) if shard.suffix.lower() == ".parquet" else self._mapped(shard)
            except ERRORS as error:
                self.unreadable[len(self.groups)] = str(error)
                self.groups.append(Group(shard, None, 0, 1))
        self.starts = [0, *accumulate(group.rows for group in self.groups)]
        self.suspects = [self.starts[group] for group in self.unreadable]
        self.parquet, self.notes = rows_of(self.groups, self.state, copies)
        self._soundness: dict[int, bool] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Record:
        number = bisect(self.starts, index) - 1
        group, row = self.groups[number], index - self.starts[number]
        place = f"{group.shard} row {group.first + row}"
        try:
            batch = self._row(number, row)
            fields = {name: _value(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
        except ERRORS as error:
            raise Flaw("record", "cannot be read", f"{place} ({' '.join(str(error).split())[:120]})", REPLACE) from None
        return Record(place, lower_keys(fields), group.shard.parent)

    def _row(self, group: int, row: int) -> pyarrow.RecordBatch:
        if group in self.unreadable:
            raise ValueError(self.unreadable[group])
        if group not in self.batches:
            return self.parquet.row(group, row)
        batch = self.batches[group].slice(row, 1)
        if not self._is_sound(group):
            batch.validate(full=True)
        return batch

    def _is_sound(self, group: int) -> bool:
        """Validates a batch once. Validating one row takes as long, since it covers all the batch's nested values."""
        if group not in self._soundness:
            self._soundness[group] = False
            with contextlib.suppress(*ERRORS):
                self.batches[group].validate(full=True)
                self._soundness[group] = True
        return self._soundness[group]

    def _mapped(self, shard: Path) -> list[Group]:
        with pyarrow.memory_map(str(shard)) as mapped:
            open_table = pyarrow.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pyarrow.ipc.open_stream
            batches = open_table(mapped).read_all().to_batches()
        self.batches.update(enumerate(batches, start=len(self.groups)))
        firsts = accumulate(map(len, batches), initial=0)
        return [Group(shard, None, first, len(batch)) for first, batch in zip(firsts, batches, strict=False)]


def _value(column: pyarrow.Array) -> Any:
    """The value of a column of one row. Nested lists of floats become a Tensor, without a copy as Python lists."""
    column = getattr(column, "storage", column)
    leaves, shape = column, []
    while isinstance(leaves, LISTS) and len(leaves):
        lists, leaves = len(leaves), leaves.flatten()
        shape.append(len(leaves) // lists)
    if not shape or not len(leaves) or not pyarrow.types.is_floating(leaves.type):
        return column[0].as_py()
    width = leaves.type.bit_width // 8
    data = leaves.buffers()[1].slice(leaves.offset * width, len(leaves) * width).to_pybytes()
    return Tensor(f"F{8 * width}", tuple(shape), data)
