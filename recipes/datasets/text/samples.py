"""Documents as the tokens that a model trains on. The check, the preview and the ranks all read them here."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from recipes.datasets import images, videos
from recipes.datasets.files import Flaw
from recipes.datasets.held_out import validation_plan
from recipes.datasets.parts import WithParts
from recipes.datasets.reader import Facts, Note, Reader
from recipes.datasets.records import Blob, Record, start_of
from recipes.datasets.summary import ShownText
from recipes.datasets.text.documents import Documents
from recipes.datasets.text.forms import ANSWER, IMAGE, MEDIUM, PLAIN, VIDEO, Document, Medium
from recipes.datasets.text.pairs import PAIR
from recipes.datasets.text.sequences import needs_lengths
from recipes.datasets.text.skimming import Skimmer
from recipes.files.text import DataError
from recipes.models.transformer import PATCH, Grid, LanguagePlan
from recipes.spec.data import Text

if TYPE_CHECKING:
    from recipes.datasets.text.answers import Marked
    from recipes.datasets.text.vocabulary import Vocabulary

MARKUP, PROMPT, SIGHT = "markup", "prompt", "sight"  # with ANSWER, the kinds of token
REJECTED = "\n[rejected] "  # in a preview
MOST_CHARACTERS = 2**22  # of a sample. Tokenizing takes some hundred bytes for each.
MOST_TOKENIZED = 50_000  # chats that are each examined in full
CUT = Note("longer than --seq-length, and cut", "raise --seq-length, to train on all of each")
MOVED = Note(
    "with an answer in pixel coordinates, which the scaling of its image moves",
    f"scale images and coordinates first, to sides that are multiples of {2 * PATCH} within --max-image-tokens",
)


class Sight(NamedTuple):
    """An image or a clip, as the vision tower takes it."""

    file: Path | Blob
    grid: Grid


@dataclass
class Tokens:
    ids: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    sights: list[Sight] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # of the tokens of each sight
    rejected: "Tokens | None" = None

    def add(self, ids: list[int], kinds: list[str]) -> None:
        self.ids += ids
        self.kinds += kinds

    def cut_to(self, room: int, is_paired: bool = False) -> None:
        """Drop the start of a long prompt, to leave the first answer or a quarter of the room; then drop the end.

        An image is kept whole or not at all. Both answers of a pair keep the same prompt, and so that quarter.
        """
        first = self.kinds.index(ANSWER)
        answer = sum(1 for _ in next(groupby(self.kinds[first:]))[1])
        excess = max(first + min(room if is_paired else answer, room // 4) - room, 0)
        dropped = [index for index in range(first) if self.kinds[index] == PROMPT][:excess]
        kept = sorted(set(range(len(self.ids))) - set(dropped))[:room]
        end = min([kept[-1] + 1, *(span.start for span in self.spans if span.stop > kept[-1])])
        self.sights = self.sights[: sum(span.stop <= end for span in self.spans)]
        kept = [index for index in kept if index < end]
        self.ids, self.kinds = [self.ids[index] for index in kept], [self.kinds[index] for index in kept]


class TextSamples(Reader):
    """Without a vocabulary, documents are examined and not tokenized."""

    data: Text

    def __init__(
        self, plan: LanguagePlan, vocabulary: "Vocabulary | None", quick: bool = False, exact: bool = False
    ) -> None:
        """Each chat of a large set is measured if the reader is `exact`; or if the run needs that, unless `quick`."""
        self.plan, self.model, self.data, self.vocabulary = plan, plan.architecture, plan.data, vocabulary
        self.documents = Documents(plan.data, takes_clips=bool(self.model.frames_in_a_slice))
        self.records = self.documents.records
        are_chats = vocabulary and self.documents.are_plain() is False
        if vocabulary and are_chats and vocabulary.chats.rewrites_answers():
            subject = plan.data.path, vocabulary.identity
            self.records = WithParts(
                self.records, lambda each: len(self._parts(self.documents.as_written(each))), subject
            )
        is_large = vocabulary and MOST_TOKENIZED < len(self) == self.records.distinct
        is_large = is_large and plan.data.objective != "dpo"
        self.goes_by_shape = bool(is_large and not self.model.vision and are_chats)
        self.skims = self.goes_by_shape and not exact and (quick or not needs_lengths(plan))
        self.at_once = 32 if self.model.vision else 2048 if self.goes_by_shape else 256

    @property
    def settings(self) -> object:  # type: ignore[override]
        return self.model, self.data.pack is None, self.skims, self.vocabulary and self.vocabulary.identity

    def __getitem__(self, index: int) -> Document:
        records = self.records
        document = self.documents[records.original(index)]
        if sum(len(turn.text) for turn in document.turns) > MOST_CHARACTERS:
            raise _too_long(document)
        return self._parts(document)[records.part(index)] if isinstance(records, WithParts) else document

    def _parts(self, document: Document) -> list[Document]:
        assert self.vocabulary
        return self.vocabulary.chats.parts_of(document)

    def content(self, index: int) -> Iterator[bytes]:
        document = self.documents[index]
        yield from (
            f"{turn.role} {turn.text.strip()} {turn.more.get('tool_calls')}".encode() for turn in document.turns
        )
        yield from (start_of(each.source) for each in document.media)

    def of_val_data(self) -> "TextSamples":
        return TextSamples(validation_plan(self.plan), None)

    def examine(self, index: int) -> Facts:
        document = self[index]
        facts = Facts(document.place, [PLAIN if document.is_plain else ANSWER], document.unused)
        facts.kinds += [PAIR] * bool(document.rejected)
        facts.kinds += {each.kind for each in document.media}
        facts.files += [each.source for each in document.media if isinstance(each.source, Path)]
        if document.media and not self.model.vision:
            return facts  # a rule says so, once
        sights = [self._sight(each, document, facts, decode=True) for each in document.media]
        if document.is_plain and self.data.pack is None:
            facts.size = len(document.turns[0].text)  # tokenizing a corpus would take too long
        elif self.vocabulary:
            tokens = self._tokens(self.vocabulary, document, sights, facts)
            facts.size = max(len(each.ids) for each in (tokens, tokens.rejected or tokens)) - 1
            facts.image_tokens = sum(each.grid.tokens for each in tokens.sights)
        return facts

    def outcomes(self, indices: Sequence[int]) -> Iterator[Facts | Flaw]:
        if not self.goes_by_shape:
            return super().outcomes(indices)
        return self._skimmer.outcomes(zip(indices, self.records.many(indices), strict=True), self.outcome)

    @cached_property
    def _skimmer(self) -> Skimmer:
        assert self.vocabulary
        template, marks = self.vocabulary.template, (*self.vocabulary.chats.openers, *self.vocabulary.chats.enders)
        looked_for = {*template.looked_for(), *marks, template.asking.strip()} - {""}
        return Skimmer(self.data.seq_length, looked_for, None if self.skims else self._length)

    def _length(self, record: Record) -> int:
        """That of an ordinary chat, which needs no search for its answers."""
        assert self.vocabulary
        turns = self.documents.as_written(record).turns
        text = self.vocabulary.template.render([{"role": turn.role, "content": turn.text} for turn in turns])
        return len(self.vocabulary.markup(text)) - 1

    def tokens(self, document: Document) -> Tokens:
        assert self.vocabulary
        facts = Facts(document.place)
        sights = [self._sight(each, document, facts, decode=False) for each in document.media]
        return self._tokens(self.vocabulary, document, sights, facts)

    def uncut(self, document: Document) -> tuple[str, Tokens]:
        """A chat's marked-up text, and all its tokens."""
        assert self.vocabulary
        sights = [self._sight(each, document, Facts(document.place), decode=False) for each in document.media]
        marked = self.vocabulary.chats.mark_up(document)
        return marked.text, _tokenized(self.vocabulary, marked, sights)

    def shown(self, index: int) -> ShownText:
        assert self.vocabulary
        tokens, runs = self.tokens(self[index]), []
        if other := tokens.rejected:  # the same prompt, and then the other answer
            start = other.kinds.index(ANSWER)
            between = self.vocabulary.markup(REJECTED)
            tokens.add(between + other.ids[start:], [MARKUP] * len(between) + other.kinds[start:])
        for is_trained, run in groupby(zip(tokens.ids, tokens.kinds, strict=True), key=lambda each: each[1] == ANSWER):
            pieces = [
                (is_image, list(ids)) for is_image, ids in groupby((each for each, _ in run), key=lambda each: each < 0)
            ]
            decode = self.vocabulary.core.decode
            texts = [
                f"<{len(ids)} image tokens>" if is_image else decode(ids, skip_special_tokens=False)
                for is_image, ids in pieces
            ]
            runs.append(("".join(texts), is_trained))
        return ShownText(runs)

    def _tokens(self, vocabulary: "Vocabulary", document: Document, sights: list[Sight], facts: Facts) -> Tokens:
        if document.is_plain:
            ids = vocabulary.document(document.turns[0].text)
            tokens = Tokens(ids, [ANSWER] * len(ids))
            if self.data.pack is None:  # it is a part of one stream
                return tokens
        else:
            marked = vocabulary.chats.mark_up(document)
            if len(marked.text) > 2 * MOST_CHARACTERS:  # with its tools and calls
                raise _too_long(document)
            tokens = _tokenized(vocabulary, marked, sights)
            facts.unused = [*facts.unused, *marked.unused]
            if document.rejected:
                other = vocabulary.chats.mark_up(document.rejected)
                tokens.rejected = _tokenized(vocabulary, other, sights)
        sides, room = [tokens, *filter(None, [tokens.rejected])], self.data.seq_length + 1
        if any(len(each.ids) > room for each in sides) and all(ANSWER in each.kinds for each in sides):
            facts.notes.append(CUT)
            for each in sides:
                each.cut_to(room, is_paired=len(sides) > 1)
        if any(max(each.ids) >= self.model.vocabulary for each in sides):
            raise Flaw("record", "with a special token that the model lacks", document.place, "remove that token")
        if any(ANSWER not in each.kinds[1:] for each in sides):
            problem = f"with no token to train on within --seq-length {self.data.seq_length}"
            raise Flaw("record", problem, document.place, "raise --seq-length, or remove each")
        return tokens

    def _sight(self, medium: Medium, document: Document, facts: Facts, decode: bool) -> Sight:
        if medium.kind == VIDEO:
            return Sight(medium.source, self._clip_grid(medium.source, document.place, decode))
        size = images.upright_size(medium.source, decode)
        if not size:
            raise Flaw(IMAGE, "cannot be read", medium.source, "replace or remove each")
        grid, pattern = self.model.image_grid(self.data, *size), self.model.coordinates
        is_scaled = size != (2 * PATCH * grid.rows, 2 * PATCH * grid.columns)
        if (
            pattern
            and is_scaled
            and MOVED not in facts.notes
            and any(re.search(pattern, turn.text) for turn in document.turns)
        ):
            facts.notes.append(MOVED)
        return Sight(medium.source, grid)

    def _clip_grid(self, file: Path | Blob, place: str, decode: bool) -> Grid:
        if not self.model.frames_in_a_slice:
            raise Flaw("record", "with a video, which this model does not take", place, "remove each")
        if not videos.can_read_clips():
            raise Flaw(VIDEO, "cannot be read without PyAV", file, "pip install '.[data]' in the checkout")
        try:
            if first := videos.examine_clip(file, 1, rate=1):
                grid = self.model.clip_grid(self.data, first.height, first.width, videos.seconds_of(file))
                per_slice = self.model.frames_in_a_slice
                if not decode or videos.examine_clip(file, grid.slices * per_slice, per_slice / grid.seconds):
                    return grid
        except DataError:
            pass
        raise Flaw(VIDEO, "cannot be read", file, "replace or remove each")


def _too_long(document: Document) -> Flaw:
    return Flaw("record", f"above the limit of {MOST_CHARACTERS:,} characters", document.place, "split or remove each")


def _tokenized(vocabulary: "Vocabulary", marked: "Marked", sights: list[Sight]) -> Tokens:
    """The text between the images is tokenized piece by piece, as it would be between special tokens."""
    # A processor adds the start token to a chat that lacks it. A tokenizer does not.
    opening = [] if not vocabulary.model.vision or marked.text.startswith(vocabulary.chats.start) else vocabulary.start
    tokens, start = Tokens(list(opening), [MARKUP] * len(opening), sights), 0
    for index, piece in enumerate(marked.text.split(MEDIUM)):
        if index:
            image = vocabulary.image(sights[index - 1].grid)
            tokens.spans.append(range(len(tokens.ids), len(tokens.ids) + len(image)))
            tokens.add(image, [SIGHT] * len(image))
        encoding = vocabulary.core.encode(piece, add_special_tokens=False)
        offsets, kinds = encoding.offsets, [MARKUP] * len(encoding)
        for kind, spans in ((PROMPT, marked.prompts), (ANSWER, marked.answers)):
            for span in spans:
                first = bisect_right(offsets, span.start - start, key=lambda offset: offset[1])
                last = bisect_left(offsets, span.stop - start, key=lambda offset: offset[0])
                kinds[first:last] = [kind] * (last - first)
        tokens.add(encoding.ids, kinds)
        start += len(piece) + len(MEDIUM)
    return tokens
