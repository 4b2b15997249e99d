"""Text and conversations as `tokens`, the `labels` that follow them, and a `loss_mask`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from PIL import Image

from recipes.backend.data.module import SYNTHETIC_SAMPLES, Sample
from recipes.backend.data.tokenizers import Vocabulary
from recipes.backend.seeds import generator_for
from recipes.datasets.documents import ANSWER, IMAGE_MARK, Document
from recipes.datasets.images import open_rgb
from recipes.files.text import DataError


@dataclass
class Picture:
    """An image as a model takes it: the tokens that stand for it, and the fields that it adds to the sample."""

    tokens: list[int] = field(default_factory=list)
    fields: Sample = field(default_factory=dict)


ImagePreprocessor = Callable[[Image.Image], Picture]


def _sample(tokens: Sequence[int], trained: Sequence[bool]) -> Sample:
    ids = torch.tensor(tokens)
    # An image's placeholder may be negative. It is never a target, but the loss still looks its label up.
    return {"tokens": ids[:-1], "labels": ids[1:].clamp(min=0), "loss_mask": torch.tensor(trained[1:]).float()}


class Windows:
    """A stream of tokens in pieces of one length. The last piece wraps round to the start."""

    def __init__(self, tokens: numpy.ndarray, length: int, vocabulary: int) -> None:
        self.tokens, self.length, self.vocabulary = tokens, length, vocabulary

    def __len__(self) -> int:
        return -(-len(self.tokens) // self.length)

    def __getitem__(self, index: int) -> Sample:
        start = index * self.length
        piece = self.tokens[numpy.arange(start, start + self.length + 1) % len(self.tokens)]
        # Under tensor parallelism, Megatron would embed an unknown token as zeros without a word.
        if not 0 <= piece.min() <= piece.max() < self.vocabulary:
            raise DataError(f"--data has a token outside the vocabulary of {self.vocabulary} near token {start:,}")
        return _sample(piece.tolist(), [True] * len(piece))


class Dialogues:
    """One conversation in each sample, padded or cut to length. Only the answers are trained on."""

    def __init__(
        self, documents: Sequence[Document], vocabulary: Vocabulary, length: int, preprocess: ImagePreprocessor | None
    ) -> None:
        self.documents, self.vocabulary, self.length, self.preprocess = documents, vocabulary, length, preprocess

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Sample:
        document, picture = self.documents[index], Picture()
        if self.preprocess:
            # A text-only record gets a blank image after its last word, where no answer can see it. All ranks then
            # run the vision tower, as FSDP's collectives require.
            picture = self.preprocess(open_rgb(document.image) if document.image else Image.new("RGB", (56, 56)))
        closing = [] if document.image else [*picture.tokens, 0]
        room = self.length + 1 - len(closing)
        pieces = _shortened(self._pieces(document, picture.tokens if document.image else []), room)
        tokens = [token for _, piece in pieces for token in piece][:room]
        trained = [kind == ANSWER for kind, piece in pieces for _ in piece][:room]
        if document.image and not _holds(tokens[:-1] if len(tokens) == room else tokens, picture.tokens):
            raise DataError(f"--seq-length {self.length} ends before the tokens of {document.image} do")
        tokens += closing + [0] * (room - len(tokens))
        return _sample(tokens, trained + [False] * (len(tokens) - len(trained))) | picture.fields

    def _pieces(self, document: Document, image: list[int]) -> list[tuple[str, list[int]]]:
        """Runs of tokens, each of the kind "markup", "prompt" or ANSWER. The image opens the first turn."""
        markup, words, chat = self.vocabulary.markup, self.vocabulary.words, self.vocabulary.chat
        pieces = [("markup", markup(chat.start))]
        for role, text in document.turns:
            pieces.append(("markup", markup(chat.header.format(role=role))))
            if role == ANSWER:
                pieces.append((ANSWER, words(text) + markup(chat.end_of_turn)))
                continue
            if role == "user" and image:
                pieces.append(("markup", image))
                image = []
            prompt = text.replace(IMAGE_MARK, "").strip() if document.image else text
            pieces += [("prompt", words(prompt)), ("markup", markup(chat.end_of_turn))]
        return pieces


def _holds(tokens: list[int], image: list[int]) -> bool:
    """Whether all of an image's placeholders are among the tokens. Its middle token is always a placeholder."""
    return not image or tokens.count(image[len(image) // 2]) >= image.count(image[len(image) // 2])


def _shortened(pieces: list[tuple[str, list[int]]], room: int) -> list[tuple[str, list[int]]]:
    """Drop the start of a long prompt, so that the first answer, or a quarter of the sample, is left to train on."""
    first = next(index for index, (kind, _) in enumerate(pieces) if kind == ANSWER)
    excess = sum(len(piece) for _, piece in pieces[:first]) + min(len(pieces[first][1]), room // 4) - room
    kept = []
    for kind, piece in pieces[:first]:
        dropped = min(max(excess, 0), len(piece)) if kind == "prompt" else 0
        excess -= dropped
        kept.append((kind, piece[dropped:]))
    return kept + pieces[first:]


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
        return _sample(picture.tokens + words, [False] * len(picture.tokens) + [True] * len(words)) | picture.fields
