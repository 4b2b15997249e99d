"""Reads the data of a language model, and works out what a run makes of it."""

from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING

from recipes.checks.samples import CONVERSATIONS, epochs
from recipes.datasets.order import index_at
from recipes.datasets.summary import Summary, remember
from recipes.datasets.survey import Survey, checked, refuse
from recipes.datasets.text.forms import ANSWER, IMAGE, PLAIN, VIDEO
from recipes.datasets.text.samples import CUT, TextSamples
from recipes.datasets.text.sequences import packs, padded_length, pads_by_step
from recipes.files.text import DataError
from recipes.models.transformer import LanguagePlan
from recipes.spec.faults import Finding, Findings, plural, refusal, some
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError

if TYPE_CHECKING:
    from recipes.datasets.text.vocabulary import Vocabulary

MOST_FOLLOWED = 8192  # samples of a run, to find its padding
MOST_TOKENIZED = 1000  # documents of plain text, to find its tokens
MUCH_PADDING = 0.3


def examine(plan: LanguagePlan) -> None:
    """Raises RecipeError for data that cannot be trained on, and else remembers its summary."""
    remember(plan.data, Summary())
    vocabulary, notes = _vocabulary(plan)
    reader = TextSamples(plan, vocabulary)
    found, summary = checked(reader, plan.data)
    refuse(_unsuited(plan, found))
    summary.notes += notes
    is_stream = found.kinds[PLAIN] and plan.data.pack is None
    if vocabulary and found.kinds[ANSWER] and (lacking := vocabulary.lacking()):
        message = f"the tokenizer has no chat template, and lacks {some(lacking)} of {plan.model}'s markup"
        summary.notes.append((message, "give a --tokenizer that has a template"))
    if plan.data.data_version == 1:
        summary.epochs = None if is_stream else epochs(plan, len(reader) - len(found.bad))
    elif vocabulary:
        bad = set(found.bad)
        good = (index for index in range(len(reader)) if index not in bad)
        if summary.is_whole and is_stream:
            _add_stream(
                summary, plan, found, [len(reader.tokens(reader[each]).ids) for each in islice(good, MOST_TOKENIZED)]
            )
        elif summary.is_whole:
            _add_sequences(summary, plan, found)
        summary.previews = lambda: (reader.shown(index) for index in range(len(reader)) if index not in bad)
    summary.shapes = summary.shapes or [f"sequences of up to {plan.data.seq_length:,} tokens"]
    remember(plan.data, summary)


def _vocabulary(plan: LanguagePlan) -> tuple["Vocabulary | None", list[Finding]]:
    """The vocabulary; or else a note of why tokens cannot be counted here."""
    source, unknown = plan.data.tokenizer, "tokens were not counted, nor chats tried on the template"
    if not (find_spec("tokenizers") and find_spec("jinja2")):
        return None, [(f"{unknown}, for lack of tokenizers or jinja2", "pip install '.[data]' in the checkout")]
    from recipes.datasets.text.vocabulary import Vocabulary

    if source is None:
        return Vocabulary.of_bytes(plan.architecture), []
    try:
        folder = Repository(source, fetches=False).tokenizer()
    except WeightsError as error:
        return None, [(f"{unknown}: {error}", "make that tokenizer available, or give --tokenizer FOLDER")]
    if not (folder / "tokenizer.json").is_file():
        return None, [(f"{unknown}: {source} has no tokenizer.json", "save the tokenizer again with transformers")]
    try:
        return Vocabulary.read(folder, plan.architecture), []
    except DataError as error:
        raise refusal("data", f"cannot use --tokenizer {source}: {error}", "name this model's tokenizer") from None


def _unsuited(plan: LanguagePlan, found: Survey) -> Findings:
    path, kinds, has_vision = plan.data.path, found.kinds, plan.architecture.vision is not None
    if kinds[PLAIN] and kinds[ANSWER]:
        yield f"{path} holds both plain text and conversations", "keep one kind in a data set"
    elif has_vision and kinds[PLAIN]:
        yield f"{path} holds plain text, and this model has a vision tower", CONVERSATIONS
    if not has_vision and (kinds[IMAGE] or kinds[VIDEO]):
        yield f"{path} names images or videos, and this model has no vision tower", "give records without them"


def _add_stream(summary: Summary, plan: LanguagePlan, found: Survey, first_lengths: list[int]) -> None:
    """The sizes of plain text are in characters. The first documents tell how many make a token."""
    tokens = round(sum(found.sizes) * sum(first_lengths) / sum(found.sizes[: len(first_lengths)]))
    summary.epochs, summary.padding_fraction, summary.truncated = (
        epochs(plan, -(-tokens // plan.data.seq_length)),
        0.0,
        0,
    )
    about = "about " if len(first_lengths) < len(found.sizes) else ""
    summary.shapes = [f"{about}{tokens:,} tokens, joined and cut into sequences of {plan.data.seq_length:,}"]


def _add_sequences(summary: Summary, plan: LanguagePlan, found: Survey) -> None:
    data, lengths, batch = plan.data, found.sizes, plan.batch
    rows = packs(lengths, data.seq_length) if data.pack else [[index] for index in range(len(lengths))]
    summary.epochs, summary.truncated = epochs(plan, len(rows)), found.notes[CUT]
    summary.shapes = [f"{sum(lengths):,} tokens, and up to {max(lengths):,} in a sample"]
    if data.varies_in_size:
        size = batch.global_batch_size if pads_by_step(plan) else batch.micro_batch_size
        count = min(plan.training.max_steps * batch.global_batch_size, MOST_FOLLOWED)
        taken = [
            lengths[index_at(place, len(lengths), plan.training.seed)] for place in range(-(-count // size) * size)
        ]
        padded = sum(size * padded_length(plan, max(taken[start : start + size])) for start in range(0, count, size))
        summary.padding_fraction = 1 - sum(taken) / padded
        summary.shapes.append(f"padded to a {'step' if pads_by_step(plan) else 'micro batch'}'s longest")
    else:
        summary.padding_fraction = 1 - sum(lengths) / (len(rows) * data.seq_length)
        packed = f"packed into {plural(len(rows), 'sequence')} of" if data.pack else "padded to"
        summary.shapes.append(f"{packed} {data.seq_length:,}")
    if summary.padding_fraction > MUCH_PADDING and not data.pack:
        summary.notes.append((f"{summary.padding_fraction:.0%} of the tokens are padding", "--pack"))
    fullest = max(sum(found.image_tokens[index] for index in row) for row in rows)
    if fullest and fullest > (counted := plan.architecture.most_image_tokens(data)):
        message = f"a sequence has up to {fullest:,} tokens of images, and the estimate counts {counted:,}"
        summary.notes.append((message, "leave memory to spare, or freeze the vision tower"))
