"""The images that an editing model starts from: in folders beside --data, or in columns of its records."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from recipes.datasets import files
from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw
from recipes.datasets.index.stamps import files_below
from recipes.datasets.records import Blob, Record, media_of
from recipes.spec.data import Captioned
from recipes.spec.faults import plural

COLUMN = re.compile(
    r"(control|conditioning|condition|cond|reference|ref|source|input|original)(_?(images?|path|file_name))?_?\d?"
)


def columns_of(fields: Mapping[str, Any]) -> list[str]:
    """The columns that hold images or their files' names, and not a text such as where a picture came from."""

    def holds_images(name: str) -> bool:
        found = media_of(fields[name], "")
        return bool(found) and all(isinstance(each, Blob) or _is_image(str(each)) for each in found)

    return sorted(name for name in fields if COLUMN.fullmatch(name) and holds_images(name))


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in files.IMAGE_SUFFIXES and "://" not in name


class References:
    def __init__(self, data: Captioned) -> None:
        self.data = data
        self.by_name: list[dict[str, list[Path]]] = []  # in each folder, with and without the subfolders
        for folder in map(Path, data.control_data):
            self.by_name.append(found := dict[str, list[Path]]())
            for file in (Path(each) for each in files_below(folder) if _is_image(str(each))):
                for name in {str(file.relative_to(folder).with_suffix("")), f"*/{file.stem}"}:
                    found.setdefault(name, []).append(file)

    def files(self) -> Iterator[Path]:
        return (
            file for found in self.by_name for name in sorted(found) if name.startswith("*/") for file in found[name]
        )

    def of(self, record: Record, fields: Fields, result: Path | Blob) -> tuple[Path | Blob, ...]:
        if not self.data.references:
            return ()
        found = [self._matching(result, each, record.place) for each in self.by_name]
        for name in [] if found else columns_of(fields.left):
            named = media_of(fields.take(name), record.place)
            found += [
                each if isinstance(each, Blob) else files.relative_file(record.folder, str(each)) for each in named
            ]
        if len(found) != self.data.references:
            problem = f"without exactly {plural(self.data.references, 'reference image')}"
            raise Flaw(
                "record", problem, record.place, "give each as many, in --control-data or in a column called control"
            )
        return tuple(found)

    def _matching(self, result: Path | Blob, by_name: dict[str, list[Path]], place: str) -> Path | Blob:
        if not isinstance(result, Path):
            raise Flaw("image", "with no file name to find in --control-data", place, "give a column called control")
        own = os.path.splitext(os.path.relpath(result, self.data.location))[0]
        found = by_name.get(own) or by_name.get(f"*/{result.stem}", [])
        if len(found) != 1:
            raise Flaw("image", "without one image of its name in --control-data", place, "add or rename them")
        return found[0]
