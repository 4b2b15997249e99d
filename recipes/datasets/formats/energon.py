"""Energon: a WebDataset whose `.nv-meta` names the shards of each split, and the members behind each field."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from braceexpand import braceexpand

from recipes.datasets.formats.tar import Entry, WebDataset
from recipes.files.text import DataError, read_text
from recipes.spec.faults import refusal

RENAMED = {"context": "prompt", "answers": "answer"}  # the fields of a VQASample


class Energon(WebDataset):
    def __init__(self, meta: Path, most_shards: int | None = None, encoding: str | None = None) -> None:
        folder = meta.parent
        try:
            split, dataset = (yaml.safe_load(read_text(meta / f"{n}.yaml")) for n in ("split", "dataset"))
            self.excluded = {name for names in split.get("exclude") or [] for name in braceexpand(names)}
            names = [name for names in split["split_parts"]["train"] for name in braceexpand(names)]
            self.field_map = {str(name): str(source) for name, source in (dataset.get("field_map") or {}).items()}
        except (DataError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            message = f"cannot read the train split of {meta}: {' '.join(str(error).split())}"
            raise refusal("data", message, "run `energon prepare` on the folder again") from None
        if dataset.get("sample_loader"):
            message = f"the sample_loader of {folder} is code, and is not run; members are read by their extensions"
            self.notes = [(message, "give dataset.yaml a field_map, if they mean something else")]
        self.names = {folder / name: name for name in names if name not in self.excluded}
        super().__init__(list(self.names)[:most_shards], encoding, (sorted(self.excluded), self.field_map))

    def scan(self, shard: Path) -> Iterator[Entry]:
        return (entry for entry in super().scan(shard) if f"{self.names[shard]}/{entry[0]}" not in self.excluded)

    def fields(self, parts: dict[str, Any]) -> dict[str, Any]:
        fields = {RENAMED.get(name, name): _select(parts, source) for name, source in self.field_map.items()}
        if isinstance(answers := fields.get("answer"), list) and answers:
            fields["answer"], fields["answers after the first"] = answers[0], answers[1:]
        named = {_steps(choice)[0].lower() for source in self.field_map.values() for choice in source.split(",")}
        others = {f".{extension}": value for extension, value in parts.items() if extension not in named}
        return fields | others if fields else super().fields(parts)


def _steps(choice: str) -> list[str]:
    return re.split(r"[][]+", choice.strip().rstrip("]"))


def _select(parts: dict[str, Any], source: str) -> Any:
    """The value that an entry of a field_map names.

    `png,jpg` is the first of those members that the sample has, and `json[0][value]` a value within one.
    """
    for choice in source.split(","):
        extension, *keys = _steps(choice)
        with contextlib.suppress(LookupError, TypeError, ValueError):
            value = parts[extension.lower()]
            for key in keys:
                value = value[int(key) if isinstance(value, list) else key]
            return value
    return None
