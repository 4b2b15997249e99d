"""What the check of a data set found, for the plan to show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.spec.data import Data
from recipes.spec.faults import Finding

if TYPE_CHECKING:
    from PIL.Image import Image


class ShownText(NamedTuple):
    runs: list[tuple[str, bool]]  # each piece of the text, and whether it is trained on

    def as_json(self) -> dict[str, Any]:
        return {"text": "".join(text for text, _ in self.runs), "trained": [text for text, on in self.runs if on]}


class ShownImage(NamedTuple):
    caption: str | None  # None for stored features, which have no pixels either
    height: int
    width: int
    file: str
    thumbnail: "Image | None" = None

    def as_json(self) -> dict[str, Any]:
        return {"caption": self.caption, "height": self.height, "width": self.width, "file": self.file}


Shown = ShownText | ShownImage


@dataclass
class Summary:
    """A figure is None where it is not known."""

    samples: int | None = None
    left_out: int | None = None
    is_whole: bool = False  # whether every sample was read
    validation_samples: int = 0
    sequences: int | None = None  # the places in a batch that an epoch fills
    epochs: float | None = None
    tokens: int | None = None  # in an epoch, without padding
    longest: int | None = None  # the tokens of the longest sample
    most_image_tokens: int | None = None  # in one sequence
    padding_fraction: float | None = None
    truncated: int | None = None
    shapes: list[str] = field(default_factory=list)  # what the samples are made into, in words
    notes: list[Finding] = field(default_factory=list)
    has_masks: bool = False  # which weight the loss
    is_stream: bool = False  # of tokens, which is cut into sequences
    for_ranks: Callable[[], object] = lambda: None  # makes the indexes that only a run needs
    previews: Callable[[], Iterator[Shown]] = lambda: iter(())

    def as_json(self) -> dict[str, Any]:
        names = ("samples", "left_out", "validation_samples", "epochs", "padding_fraction", "truncated")
        return {name: getattr(self, name) for name in names}


# That of the latest check. It spares the warnings and the plan a second pass over the files.
_latest: dict[Data, Summary] = {}


def remember(data: Data, summary: Summary) -> None:
    _latest.clear()
    _latest[data] = summary


def summary_of(data: Data) -> Summary:
    return _latest.get(data) or Summary()
