"""Chats about images, with the tokens and the pixels that the model's own processor makes of them."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from recipes.backend.data.module import Sample
from recipes.backend.data.text import BLANK, Picture, chat_sample
from recipes.backend.data.tokenizers import LoadedVocabulary
from recipes.datasets.images import open_rgb
from recipes.datasets.selection import Selection
from recipes.datasets.text.forms import ANSWER, MEDIUM
from recipes.datasets.text.samples import SIGHT, TextSamples, Tokens
from recipes.files.text import DataError
from recipes.models.hf_vision.processing import image_mark, inputs_of, load_processor
from recipes.stored.hub import Repository

IMAGE = "image "  # starts the names of a sample's fields that are the model's own arguments


class Processor:
    def __init__(self, plan: Any, vocabulary: LoadedVocabulary) -> None:
        self.library = load_processor(Repository(plan.saving.init_from).processor(), plan.data.max_image_tokens)
        self.library.tokenizer = vocabulary.tokenizer
        self.mark = vocabulary.template.image_mark or image_mark(self.library)

    def picture(self, *images: Image.Image) -> Picture:
        """Images without any text."""
        return self.picture_in(self.mark * len(images), images, is_whole=False)

    def picture_in(self, text: str, images: Sequence[Image.Image], is_whole: bool = True) -> Picture:
        made = inputs_of(self.library, text, images, is_whole)
        tokens = made.pop("input_ids")[0].tolist()
        return Picture(tokens, {IMAGE + name: [each] for name, each in made.items() if name not in self.typed})

    @cached_property
    def typed(self) -> dict[str, list[int]]:
        """The arguments that say which tokens are an image's, each with those tokens."""
        made = inputs_of(self.library, self.mark, [Image.new("RGB", BLANK)], is_whole=False)
        tokens = made["input_ids"]
        return {name: tokens[each != 0].unique().tolist() for name, each in made.items() if "token_type" in name}

    def arguments(self, tokens: Tensor, batch: Sample, dtype: torch.dtype) -> dict[str, Tensor]:
        found = {name.removeprefix(IMAGE): each for name, each in batch.items() if name.startswith(IMAGE)}
        types = {name: sum(tokens == each for each in ids) + 0 * tokens for name, ids in self.typed.items()}
        return {name: each.to(dtype) if each.is_floating_point() else each for name, each in found.items()} | types


class ProcessedChats:
    def __init__(self, reader: TextSamples, documents: Selection, processor: Processor) -> None:
        self.reader, self.documents, self.processor = reader, documents, processor

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> Sample:
        document, processor = self.documents[index], self.processor
        text, tokens = self.reader.uncut(document)
        images = [open_rgb(each.file) for each in tokens.sights]
        if images:
            whole = processor.picture_in(text.replace(MEDIUM, processor.mark), images)
            tokens = _aligned(tokens, whole.tokens, document.place)
        if len(tokens.ids) > (room := self.reader.data.seq_length + 1):
            uncut = copy(tokens)
            tokens.cut_to(room)
            tokens = tokens if ANSWER in tokens.kinds else uncut  # the check took its images for smaller
        if not tokens.sights:  # every rank must run the vision tower. At the end, an image changes nothing.
            whole = processor.picture(Image.new("RGB", BLANK))
            tokens.add([*whole.tokens, tokens.ids[-1]], [SIGHT] * (len(whole.tokens) + 1))
        elif len(tokens.sights) < len(images):
            whole = processor.picture(*images[: len(tokens.sights)])
        return chat_sample(tokens) | whole.fields | {"lengths": (len(tokens.ids) - 1,)}


def _aligned(ours: Tokens, ids: list[int], place: str) -> Tokens:
    """The processor's tokens, with the kinds of ours. One beside an image may have merged with the image's frame."""
    found, spelled = Tokens(ids, [SIGHT] * len(ids), ours.sights), "".join(map(chr, ids))
    starts = [0, *(span.stop + 1 for span in ours.spans)]
    stops = [*(span.start - 1 for span in ours.spans), len(ours.ids)]
    end = 0
    for number, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        piece = "".join(map(chr, ours.ids[start : max(stop, start)]))
        at = spelled.rfind(piece, end) if number == len(ours.spans) else spelled.find(piece, end)
        if at < 0:
            raise DataError(f"the model's processor changes the text of {place}")
        found.kinds[at : at + len(piece)] = ours.kinds[start : start + len(piece)]
        found.spans += [range(end, at)] if number else []
        end = at + len(piece)
    # Images with no text between them cannot be told apart, so they are cut together.
    for number in reversed(range(len(found.spans) - 1)):
        if found.spans[number].stop == found.spans[number + 1].start:
            found.spans[number : number + 2] = [range(found.spans[number].start, found.spans[number + 1].stop)] * 2
    return found
