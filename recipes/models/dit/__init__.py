"""NeMo's DiT with cross-attention, for images or clips."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from recipes.models.denoiser import TIME_FEATURES, TOWER
from recipes.models.video import PATCH_VALUES, VideoTransformer
from recipes.spec.architecture import Adapted, Weights, indivisible, linear
from recipes.spec.data import CaptionedClips
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.work import Work


@dataclass(frozen=True)
class Dit(VideoTransformer):
    frame_rate = 30  # what NeMo conditions it on when it is given none
    backend = "recipes.models.dit.network:DitModel"
    offers = frozenset({"fp8"})
    needed_targets: ClassVar = {"modulation": "its gates start at zero, and would hide every other adapter"}
    unsupported: ClassVar = {
        "pp": "every stage would copy its timestep embedder, and the distributed optimizer cannot tie the copies",
        "sequence_parallel": "NeMo's DiT would gather the timestep embedding as if it were part of the sequence",
    }

    def flaws(self) -> Iterator[str]:
        yield from indivisible("heads x head_size", self.hidden, "for its table of positions", 16)
        if self.hidden < TIME_FEATURES:
            yield f"heads x head_size must be at least {TIME_FEATURES}, the size of the frame rate's embedding"

    def weights(self) -> tuple[Weights, ...]:
        h, text = self.hidden, self.text_size
        conditions = 2 * linear(h, h) + 2 * linear(TIME_FEATURES, TIME_FEATURES) + h  # timestep, frame rate, a norm
        split = (4 * h * h) + (2 * h * h + 2 * text * h) + 8 * h * h + 9 * h * h  # two attentions, MLP, modulation
        adapted = Adapted(6 * h + (4 * h + text + 2 * h), 10 * h, 10 * h)
        return (
            Weights("embeddings", TOWER, whole=linear(PATCH_VALUES, h) + conditions),
            Weights("blocks", TOWER, whole=2 * self.head_size, split=split, blocks=self.layers, adapted=adapted),
            Weights("output", TOWER, whole=linear(h, PATCH_VALUES)),
        )

    def count_work(self, data: CaptionedClips, work: Mapping[str, Work]) -> None:
        block, h, words, patches = work["blocks"], self.hidden, data.text_length, prod(self.grid(data))
        tokens, part = patches / block.layout.cp, h / block.layout.tp
        work["embeddings"].linear(tokens, PATCH_VALUES, h, keeps=words * self.text_size, on_data=True)
        block.stream, block.keys = tokens * h, 2 * patches * part
        block.linear(1, h, 9 * part)
        # Three times a norm's input and output, and what its gate weighs. Compiled: two inputs, and what gates weigh.
        block.keep((5 if block.compiled else 9) * tokens * h)
        block.linear(tokens, h, 3 * part)
        if not block.compiled:
            block.keep(2 * tokens * part, fp32=True)  # NeMo's norms of queries and keys
        if block.trained and not block.compiled:
            block.keep(2 * tokens * part)
        block.attention(tokens, patches, part)
        block.keep((2 * tokens + (4 * tokens if block.layout.cp == 1 else 2 * patches)) * part)
        block.linear(tokens, h, part)
        block.linear(words, self.text_size, 2 * part, keeps=0, on_data=True)
        block.attention(tokens, words, part)
        block.keep(2 * (tokens + words) * part)
        block.linear(2 * tokens, part, h, keeps=0)
        with block.inside("mlp", inputs=tokens * h):
            block.linear(tokens, h, 4 * part)
            block.keep(4 * tokens * part)
            block.linear(tokens, 4 * part, h)
        work["output"].linear(tokens, h, PATCH_VALUES)

    def split_dimensions(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def fp8_sides(self, data: CaptionedClips, layout: Parallelism) -> dict[str, int]:
        patches = {f"a rank's part of {t} x {h} x {w} patches": t * h * w // layout.cp for t, h, w in self.grids(data)}
        widths = {"a rank's part of the hidden size": self.hidden // layout.tp, "the text's width": self.text_size}
        return {"--text-length": data.text_length, **patches, **widths}
