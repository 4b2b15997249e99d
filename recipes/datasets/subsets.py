"""kohya's subsets of a folder: from its dataset.toml, or else from names such as `10_a kettle` and `reg`."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from recipes.files.text import DataError, read_text
from recipes.spec.faults import refusal, some

NAMED = re.compile(r"([1-9]\d{0,2})_(.+)")  # the repeats, and the caption of images that have none. 2024_ is a year.
REGULARISATION = re.compile(r"(reg|regulari[sz]ation|class)([ _-]?(images?|imgs?|data))?", re.IGNORECASE)
MOST_BYTES, MOST_REPEATS = 2**20, 999
USED = ("image_dir", "num_repeats", "class_tokens", "is_reg", "datasets", "subsets")


class Subset(NamedTuple):
    name: str = ""
    repeats: int = 1
    caption: str | None = None  # of the images that have none
    is_regularisation: bool = False  # whose images show the class without the trigger


class Subsets:
    def __init__(self, folder: Path, encoding: str | None) -> None:
        self.folder, self.unused = folder, set[str]()
        with os.scandir(folder) as entries:  # pathlib would hold them all
            files = sorted(folder / each.name for each in entries if each.name.lower().endswith(".toml"))
        configs = {file: config for file in files if (config := _read(file, encoding))}
        if len(configs) > 1:
            raise refusal("data", f"{some(list(map(str, configs)))} describe the same folder", "keep one")
        self.file = next(iter(configs), None)
        try:
            self.listed = dict(self._listed(configs[self.file])) if self.file else {}
        except (LookupError, TypeError, AttributeError):
            fix = "give each [[datasets.subsets]] an image_dir"
            raise refusal("data", f"{self.file} is not a list of kohya's subsets", fix) from None

    def of(self, parent: str) -> Subset | None:
        """The subset of a folder's images. None for a folder that dataset.toml leaves out."""
        if self.file:
            return self.listed.get(os.path.abspath(parent))
        if not (named := NAMED.fullmatch(os.path.basename(parent))):
            return Subset()
        above = os.path.basename(os.path.dirname(os.path.abspath(parent)))
        return Subset(named[0], int(named[1]), named[2], REGULARISATION.fullmatch(above) is not None)

    def notes(self) -> Iterator[tuple[str, str]]:
        if self.file and self.unused:
            message = f"these keys of {self.file.name} are not used: {some(sorted(self.unused), 100)}"
            yield message, "none; flags such as --height, --buckets and --global-batch-size set such things"

    def _listed(self, config: dict[str, Any]) -> Iterator[tuple[str, Subset]]:
        for dataset in config["datasets"]:
            for subset in dataset["subsets"]:
                settings = config.get("general", {}) | dataset | subset
                self.unused |= settings.keys() - {*USED, *_followed_anyway(settings)}
                if type(repeats := settings.get("num_repeats", 1)) is not int or not 1 <= repeats <= MOST_REPEATS:
                    raise refusal("data", f"{self.file} has num_repeats = {repeats!r}", f"give 1 to {MOST_REPEATS}")
                place, caption = self._found(settings["image_dir"]), settings.get("class_tokens")
                name = os.path.relpath(place, self.folder)
                yield place, Subset(name, repeats, caption and str(caption), bool(settings.get("is_reg")))

    def _found(self, image_dir: str) -> str:
        """The file was often written on another machine, so the longest end of the path that is here counts."""
        parts = [each for each in re.split(r"[\\/]", image_dir) if each not in ("", ".", "..")]
        places = [self.folder.joinpath(*parts[start:]) for start in range(len(parts))]
        places += [self.folder] if parts[-1:] in ([], [self.folder.name]) else []
        if found := next(filter(os.path.isdir, places), None):
            return os.path.abspath(found)
        message = f"{self.file} has the image_dir {image_dir!r}, which is not in {self.folder}"
        raise refusal("data", message, "put that folder, or a link to it, there")


def _followed_anyway(settings: dict[str, Any]) -> list[str]:
    return ["caption_extension"] if settings.get("caption_extension") in (".txt", ".caption") else []


def _read(file: Path, encoding: str | None) -> dict[str, Any] | None:
    """None for a TOML file about something else."""
    try:
        text = read_text(file, MOST_BYTES, encoding) if file.is_file() else ""
        return tomllib.loads(text) if "subsets" in text else None
    except (DataError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise refusal("data", f"cannot read {file}: {error}", "correct or remove it") from None
