"""Text and conversations as `tokens`, the `labels` that follow them, and a `loss_mask`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from PIL import Image
from torch.utils.data import default_collate

from recipes.backend.data.module import SYNTHETIC_SAMPLES, Sample
from recipes.backend.data.padding import padded
from recipes.backend.seeds import generator_for
from recipes.datasets.images import open_rgb
from recipes.datasets.selection import Selection
from recipes.datasets.text.forms import ANSWER
from recipes.datasets.text.samples import Sight, TextSamples, Tokens
from recipes.datasets.text.sequences import stored_packs
from recipes.datasets.videos import first_frames
from recipes.files.text import DataError
from recipes.models.transformer import Grid
from recipes.spec.seeds import seed_for


@dataclass
class Picture:
    """An image as a model takes it: the tokens that stand for it, and the fields that it adds to the sample."""

    tokens: list[int] = field(default_factory=list)
    fields: Sample = field(default_factory=dict)


ImagePreprocessor = Callable[[Image.Image], Picture]
Pixels = Callable[
    [list[Image.Image], Grid], Sample
]  # the fields, each a list, that an image or a clip adds to a sample
BLANK = (56, 56)  # the size of the image that the vision tower is given where there is none


def sample_of(tokens: Sequence[int], trained: Sequence[bool]) -> Sample:
    ids = torch.tensor(tokens)
    # An image's placeholder is negative. It is never a target, but the loss still looks its label up.
    return {"tokens": ids[:-1], "labels": ids[1:].clamp(min=0), "loss_mask": torch.tensor(trained[1:]).float()}


def chat_sample(tokens: Tokens) -> Sample:
    return sample_of(tokens.ids, [kind == ANSWER for kind in tokens.kinds])


def _pair(*sides: Tokens) -> Sample:
    """Two rows of one length. `key` is the same for the same pair, in any run."""
    lengths = [len(each.ids) - 1 for each in sides]
    rows = default_collate([padded(chat_sample(each), max(lengths)) for each in sides])
    return rows | {"lengths": (sum(lengths),), "key": (seed_for(*(each.ids for each in sides)),)}


class Windows:
    """A stream of tokens in pieces of one length. The last wraps round to the start, or else is shorter."""

    def __init__(self, tokens: Any, length: int, vocabulary: int, wraps: bool = True) -> None:
        self.tokens, self.length, self.vocabulary, self.wraps = tokens, length, vocabulary, wraps

    def __len__(self) -> int:
        return -(-(len(self.tokens) - (0 if self.wraps else 1)) // self.length)

    def __getitem__(self, index: int) -> Sample:
        start = index * self.length
        piece = _listed(self.tokens[start : start + self.length + 1])
        while self.wraps and (lacking := self.length + 1 - len(piece)):
            piece += _listed(self.tokens[:lacking])
        # Under tensor parallelism, Megatron would embed an unknown token as zeros without a word.
        if not 0 <= min(piece) <= max(piece) < self.vocabulary:
            raise DataError(f"--data has a token outside the vocabulary of {self.vocabulary} near token {start:,}")
        return sample_of(piece, [True] * len(piece))


def _listed(tokens: Any) -> list[int]:
    return tokens.tolist() if isinstance(tokens, numpy.ndarray) else list(tokens)


class Sequences:
    """One document in each sample, or as many as fit. `lengths` has the tokens of each, and the collator pads."""

    def __init__(self, reader: TextSamples, documents: Selection, pixels: Pixels) -> None:
        self.reader, self.documents, self.pixels = reader, documents, pixels
        self.packs = stored_packs(documents, reader.data.seq_length)[0] if reader.data.pack else None
        self.lengths = documents.sizes  # of each document, if they were measured

    def __len__(self) -> int:
        return len(self.packs or self.documents)

    def __getitem__(self, index: int) -> Sample:
        members = [self.reader.tokens(self.documents[each]) for each in (self.packs[index] if self.packs else [index])]
        if members[0].rejected:
            return _pair(members[0], members[0].rejected)
        texts = list(map(chat_sample, members))
        sample: Sample = {name: torch.cat([text[name] for text in texts]) for name in texts[0]}
        for sight in (sight for each in members for sight in each.sights):
            for name, values in self.pixels(self._frames(sight), sight.grid).items():
                sample.setdefault(name, []).extend(values)
        return sample | {"lengths": tuple(len(text["tokens"]) for text in texts)}

    def _frames(self, sight: Sight) -> list[Image.Image]:
        if not sight.grid.seconds:
            return [open_rgb(sight.file)]
        per_slice = self.reader.model.frames_in_a_slice
        frames = first_frames(sight.file, count := sight.grid.slices * per_slice, per_slice / sight.grid.seconds)
        return frames + frames[-1:] * (count - len(frames))  # the last slice may outlast the clip


class SyntheticText:
    """Random tokens, after one image of random pixels if the model takes images."""

    def __init__(self, words: int, length: int, seed: int, preprocess: ImagePreprocessor | None, side: int) -> None:
        self.words, self.length, self.seed, self.preprocess, self.side = words, length, seed, preprocess, side

    def __len__(self) -> int:
        return SYNTHETIC_SAMPLES

    def __getitem__(self, index: int) -> Sample:
        generator, picture = generator_for(self.seed, "synthetic", index), Picture()
        if self.preprocess:
            pixels: Any = torch.randint(256, (self.side, self.side, 3), generator=generator, dtype=torch.uint8)
            picture = self.preprocess(Image.fromarray(pixels.numpy()))
        words = torch.randint(self.words, (self.length + 1 - len(picture.tokens),), generator=generator).tolist()
        return sample_of(picture.tokens + words, [False] * len(picture.tokens) + [True] * len(words)) | picture.fields
