"""Parquet files, and the Arrow files of a Hugging Face dataset on disk."""

import contextlib
import json
import os
import threading
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from recipes.datasets.files import Flaw, lower_keys
from recipes.datasets.records import REPLACE, Record, RecordSource, Tensor
from recipes.files.text import DataError, read_text
from recipes.spec.faults import refusal, some

ERRORS = (pyarrow.ArrowException, OSError, ValueError)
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
    """The rows of Parquet or Arrow files.

    Parquet is read a row group at a time. An Arrow file is one group, and is mapped, not read.
    """

    def __init__(self, shards: Sequence[Path]) -> None:
        self.groups: list[tuple[Path, int, int]] = []  # a file, a group's number there, and its first row
        self.files = shards
        sizes: list[int] = []
        suspects = []
        for shard in shards:
            try:
                rows = _group_sizes(shard)
            except ERRORS:
                rows = [1]  # it counts as one bad record, and reading that says why
                suspects.append(len(sizes))
            self.groups += [(shard, number, first) for number, first in enumerate([0, *accumulate(rows)][:-1])]
            sizes += rows
        self.starts = [0, *accumulate(sizes)]
        self.suspects = [self.starts[group] for group in suspects]
        self._held: tuple[int, Any, bool] = (-1, None, False)  # a group's number, its rows, and whether all are sound
        self._lock, self._soundness = threading.Lock(), dict[int, bool]()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Record:
        group = bisect(self.starts, index) - 1
        (shard, number, first), row = self.groups[group], index - self.starts[group]
        try:
            with self._lock:
                if self._held[0] != group:
                    table = _read_group(shard, number)
                    self._held = group, table, self._is_sound(group, table)
                _, table, is_sound = self._held
            (batch,) = (each for each in table.slice(row, 1).to_batches() if len(each))
            if not is_sound:
                batch.validate(full=True)
            fields = {name: _value(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
        except ERRORS as error:
            reason = " ".join(str(error).split())[:120]
            raise Flaw("record", "cannot be read", f"{shard} row {first + row} ({reason})", REPLACE) from None
        return Record(f"{shard} row {first + row}", lower_keys(fields), shard.parent)

    def _is_sound(self, group: int, table: pyarrow.Table) -> bool:
        """Validates a group once. Validating one row takes as long, since it covers all the group's nested values."""
        if group not in self._soundness:
            self._soundness[group] = False
            with contextlib.suppress(*ERRORS):
                table.validate(full=True)
                self._soundness[group] = True
        return self._soundness[group]


def _group_sizes(shard: Path) -> list[int]:
    if shard.suffix.lower() != ".parquet":
        return [len(_read_group(shard, 0))]
    metadata = pyarrow.parquet.read_metadata(shard)
    return [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]


def _read_group(shard: Path, number: int) -> pyarrow.Table:
    if shard.suffix.lower() == ".parquet":
        with pyarrow.parquet.ParquetFile(shard, page_checksum_verification=True) as file:
            return file.read_row_group(number, use_threads=False)
    mapped = pyarrow.memory_map(str(shard))
    open_table = pyarrow.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pyarrow.ipc.open_stream
    return open_table(mapped).read_all()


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
