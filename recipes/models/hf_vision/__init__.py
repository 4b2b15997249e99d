"""Any model of transformers that takes images beside text. Its own processor makes the tokens and the pixels."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from recipes.models.hf_text import Blocks, HuggingFace, is_within
from recipes.models.transformer import LEAST_TEXT_TOKENS, Grid
from recipes.spec.architecture import Published, Weights
from recipes.spec.data import SizedImages
from recipes.spec.work import Work

SIDES = (224, 512, 1024, 2048)  # of the images whose tokens are counted


@dataclass(frozen=True)
class HuggingFaceVision(HuggingFace):
    vision_blocks: tuple[Blocks, ...] = ()  # their figures are for each token of an image
    vision_modules: tuple[str, ...] = ()
    other_vision_parameters: int = 0
    projector_modules: tuple[str, ...] = ()  # none where that is a part of the vision tower
    projector_parameters: int = 0
    token_side: int | None = None  # in pixels, if an image's tokens follow its area
    image_tokens: tuple[int, ...] = ()  # otherwise: for each height in SIDES, those of each width

    backend = "recipes.models.hf_vision.network:HuggingFaceVisionModel"
    vision: ClassVar[Any] = True
    coordinates: ClassVar = None

    @property
    def all_blocks(self) -> tuple[Blocks, ...]:
        return *self.vision_blocks, *self.blocks

    def published(self) -> Published:
        return replace(super().published(), backend="recipes.models.hf_vision.weights:PublishedHuggingFaceVision")

    def implications(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
        yield from super().implications(settings)
        if self.token_side and (room := settings["seq_length"] - LEAST_TEXT_TOKENS) >= 4:
            yield "max_image_tokens", min(settings["max_image_tokens"], room), "--seq-length"

    def tower_of(self, layer: str) -> str:
        towers = {"vision": self.vision_modules, "projector": self.projector_modules}
        return next((name for name, modules in towers.items() if is_within(layer, modules)), "language")

    def most_image_tokens(self, data: SizedImages) -> int:
        return data.max_image_tokens if self.token_side else max(self.image_tokens)

    def image_grid(self, data: SizedImages, height: int, width: int) -> Grid:
        """An estimate for the check. On a rank, the processor decides."""
        if self.token_side:
            rows, columns = (max(round(side / self.token_side), 1) for side in (height, width))
            return Grid(1, min(rows * columns, data.max_image_tokens))
        row, column = (min(bisect_left(SIDES, side), len(SIDES) - 1) for side in (height, width))
        return Grid(1, self.image_tokens[row * len(SIDES) + column])

    def image_markup(self, grid: Grid) -> list[str | int]:
        return [grid.tokens]

    def weights(self) -> tuple[Weights, ...]:
        projector = [Weights("projector", "projector", whole=self.projector_parameters)]
        return (
            Weights("patch embeddings", "vision", whole=self.other_vision_parameters),
            *(each.weights("vision") for each in self.vision_blocks),
            *(projector if self.projector_modules else ()),
            *super().weights(),
        )

    def count_work(self, data: Any, work: Mapping[str, Work]) -> None:
        tokens = self.most_image_tokens(data)
        for kind in self.vision_blocks:
            work[kind.name].stream = tokens * min(each.inputs * each.uses for each in kind.products)
            kind.count_work(work[kind.name], tokens, causal=False)
        super().count_work(data, work)
