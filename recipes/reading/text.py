"""Reads the data of a language model, and works out what a run makes of it."""

from array import array
from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from math import ceil
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

from recipes.datasets.held_out import token_span
from recipes.datasets.indexed import read_token_file, token_prefix
from recipes.datasets.order import index_at
from recipes.datasets.reader import refuse
from recipes.datasets.selection import Selection, checked
from recipes.datasets.summary import Summary
from recipes.datasets.survey import Survey
from recipes.datasets.text.forms import ANSWER, IMAGE, PLAIN, VIDEO
from recipes.datasets.text.pairs import FORM, PAIR
from recipes.datasets.text.samples import CUT, TextSamples
from recipes.datasets.text.sequences import needs_lengths, packs, pads_by_step, stored_packs
from recipes.datasets.text.stream import token_stream
from recipes.files.text import DataError
from recipes.models.transformer import LanguagePlan, padded_length
from recipes.spec.faults import Finding, Findings, plural, refusal, some
from recipes.spec.fixes import drop, use
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError

if TYPE_CHECKING:
    from recipes.datasets.text.vocabulary import Vocabulary

MOST_FOLLOWED = 8192  # samples of a run, to find its padding
MOST_TOKENIZED = 1000  # documents of plain text, or skimmed chats, to find their tokens
COMPARED_TOKENS = 4096  # more than two documents have in common by chance
MUCH_PADDING = 0.3
CONVERSATIONS = 'give LLaVA\'s JSON: records with "image" and "conversations"'


def summarize(plan: LanguagePlan, held_out: bool, exact: bool = False) -> Summary:
    """Unless it is `exact`, the lengths of a large set of chats are left for the launch to measure."""
    if prefix := token_prefix(plan.data.location):
        return _of_token_file(plan, prefix)
    vocabulary, notes = vocabulary_of(plan)
    reader = TextSamples(plan, vocabulary, quick=not plan.training.epochs, exact=exact)
    found, kept, summary = checked(reader, held_out)
    refuse(_unsuited(plan, found))
    summary.notes += notes
    is_stream = found.kinds[PLAIN] and plan.data.pack is None
    summary.is_stream = bool(is_stream)
    if vocabulary and found.kinds[ANSWER] and (lacking := vocabulary.lacking()):
        message = f"the tokenizer has no chat template, and lacks {some(lacking)} of {plan.model}'s markup"
        summary.notes.append((message, "give --chat-template FILE, or a --tokenizer that has one"))
    if more := len(reader) - reader.records.distinct:
        message = f"the chat template rewrites earlier answers, so {more:,} of them are trained as samples of their own"
        summary.notes.append((message, "none; each is trained as it would be generated"))
    if vocabulary:
        if summary.is_whole and is_stream:
            _add_stream(summary, plan, reader, kept)
            parts = [kept, *([Selection(reader, found, held_out=True)] if plan.data.val_fraction else [])]
            summary.for_ranks = lambda: [token_stream(each, vocabulary.document) for each in parts]
        elif summary.is_whole and reader.skims:
            _add_skimmed(summary, plan, reader, found, kept)
            if needs_lengths(plan):
                summary.for_ranks = lambda: summarize(plan, held_out, exact=True)
        elif summary.is_whole:
            _add_sequences(summary, plan, found, kept)
        if (summary.padding_fraction or 0) > MUCH_PADDING and not plan.data.pack:
            summary.notes.append((f"{summary.padding_fraction:.0%} of the tokens are padding", "--pack"))
        summary.previews = lambda: map(reader.shown, kept.places)
    if summary.sequences is None and found.kinds[ANSWER] and not plan.data.pack:
        summary.sequences = summary.samples
    summary.shapes = summary.shapes or [f"sequences of up to {plan.data.seq_length:,} tokens"]
    return summary


def _of_token_file(plan: LanguagePlan, prefix: str) -> Summary:
    data, vocabulary = plan.data, plan.architecture.vocabulary
    found = (
        [(f"{prefix}.bin holds only tokens, and this model has a vision tower", CONVERSATIONS)]
        if plan.architecture.vision
        else []
    )
    try:
        file = read_token_file(prefix)
        tokens = file.first_tokens()
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            message = (
                f"{prefix}.bin has tokens from {min(tokens)} to {max(tokens)}, and the vocabulary has {vocabulary}"
            )
            found.append((message, "tokenize the text with this model's tokenizer"))
        if data.val_data and (other := token_prefix(Path(data.val_data))) and _starts_within(other, tokens):
            message = (
                f"--val-data is a copy of {prefix}.bin or of a part of it, and what is held out is never trained on"
            )
            found.append((message, "give other tokens in --val-data, or --val-fraction in its place"))
    except DataError as error:
        found.append((str(error), "make the .bin and .idx again with Megatron's preprocess_data.py"))
    refuse(found)
    if (trained := token_span(file.count, data, held_out=False).stop) < 1:
        refuse([(f"--val-fraction leaves none of {file.count} tokens to train on", "give --val-data")])
    count, held = (-(-each // data.seq_length) for each in (trained, file.count - trained))
    shapes = [f"{trained:,} tokens, in sequences of {data.seq_length:,}"]
    return Summary(count, 0, True, held, count, padding_fraction=0.0, truncated=0, shapes=shapes, is_stream=True)


def _starts_within(prefix: str, tokens: array) -> bool:
    """Whether the start of a token file is among these tokens."""
    start = read_token_file(prefix).first_tokens()[:COMPARED_TOKENS]
    return array("q", start).tobytes() in array("q", tokens).tobytes()


def vocabulary_of(plan: LanguagePlan) -> tuple["Vocabulary | None", list[Finding]]:
    """The vocabulary; or else a note of why tokens cannot be counted here."""
    source, unknown = plan.data.tokenizer, "tokens were not counted, nor chats tried on the template"
    if not (find_spec("tokenizers") and find_spec("jinja2")):
        return None, [(f"{unknown}, for lack of tokenizers or jinja2", "pip install '.[data]' in the checkout")]
    from recipes.datasets.text.vocabulary import Vocabulary

    if source is None:
        return _read(lambda: Vocabulary.of_bytes(plan)), []
    try:
        folder = Repository(source, fetches=False).tokenizer()
    except WeightsError as error:
        return None, [(f"{unknown}: {error}", "make that tokenizer available, or give --tokenizer FOLDER")]
    if not (folder / "tokenizer.json").is_file():
        return None, [(f"{unknown}: {source} has no tokenizer.json", "save the tokenizer again with transformers")]
    return _read(lambda: Vocabulary.read(folder, plan), source), []


def _read(read: Callable[[], "Vocabulary"], source: str | None = None) -> "Vocabulary":
    try:
        return read()
    except DataError as error:
        message = error.message if error.fix else f"cannot use --tokenizer {source}: {error}"
        raise refusal("data", message, error.fix or "name this model's tokenizer") from None


def _unsuited(plan: LanguagePlan, found: Survey) -> Findings:
    path, kinds, has_vision = plan.data.path, found.kinds, plan.architecture.vision is not None
    if kinds[PLAIN] and kinds[ANSWER]:
        yield f"{path} holds both plain text and conversations", "keep one kind in a data set"
    elif has_vision and kinds[PLAIN]:
        yield f"{path} holds plain text, and this model has a vision tower", CONVERSATIONS
    elif kinds[PLAIN] and plan.data.chat_template:
        yield f"--chat-template has no effect on the plain text of {path}", drop("chat_template")
    if kinds[PAIR] and kinds[PAIR] < kinds[ANSWER] + kinds[PLAIN]:
        yield f"only some records of {path} have a rejected answer", "keep one kind in a data set"
    elif kinds[PAIR] and plan.data.objective != "dpo":
        yield f"{path} holds chosen and rejected answers", use(objective="dpo")
    elif not kinds[PAIR] and kinds[ANSWER] + kinds[PLAIN] and plan.data.objective == "dpo":
        yield f"DPO needs rejected answers, and {path} has none", FORM
    if not has_vision and (kinds[IMAGE] or kinds[VIDEO]):
        yield f"{path} names images or videos, and this model has no vision tower", "give records without them"


def _add_stream(summary: Summary, plan: LanguagePlan, reader: TextSamples, kept: Selection) -> None:
    """The sizes of plain text are in characters. The first documents tell how many make a token."""

    def write(writer: object) -> dict[str, int]:
        return {"tokens": sum(len(reader.tokens(each).ids) for each in islice(kept, MOST_TOKENIZED))}

    first_tokens = kept.derived("estimate", write).facts["tokens"]
    tokens = round(kept.totals["sum"] * first_tokens / sum(islice(kept.sizes, MOST_TOKENIZED)))
    summary.sequences, summary.padding_fraction, summary.truncated = -(-tokens // plan.data.seq_length), 0.0, 0
    about = "about " if len(kept) > MOST_TOKENIZED else ""
    summary.shapes = [f"{about}{tokens:,} tokens, joined and cut into sequences of {plan.data.seq_length:,}"]


def _add_skimmed(summary: Summary, plan: LanguagePlan, reader: TextSamples, found: Survey, kept: Selection) -> None:
    """The lengths of chats are not known. Those that the run starts with tell the tokens and the padding."""
    seed, size, room = plan.training.seed, _padded_together(plan), plan.data.seq_length
    count = -(-MOST_TOKENIZED // size) * size

    def write(writer: object) -> dict[str, list[int]]:
        first = (kept[index_at(place, len(kept), seed)] for place in range(count))
        return {"lengths": [len(reader.tokens(each).ids) - 1 for each in first]}

    taken = kept.derived("lengths", write, (seed, count)).facts["lengths"]
    summary.sequences, summary.truncated = len(kept), found.notes[CUT.problem]
    summary.tokens = round(sum(taken) * len(kept) / count)
    summary.shapes = [f"about {summary.tokens:,} tokens"]
    if not plan.data.pack:
        return _add_padding(summary, plan, taken, size)
    # The emptiest is the last, which counts for less among all the packs.
    fills = sorted(sum(taken[each] for each in pack) for pack in packs(taken, room))
    fill = mean(fills[1:] or [room])
    summary.sequences, summary.padding_fraction = ceil(mean(taken) * len(kept) / fill), 1 - fill / room
    summary.shapes.append(f"packed into about {plural(summary.sequences, 'sequence')} of {room:,}")


def _padded_together(plan: LanguagePlan) -> int:
    return plan.batch.global_batch_size if pads_by_step(plan) else plan.batch.micro_batch_size


def _add_padding(summary: Summary, plan: LanguagePlan, taken: list[int], size: int) -> None:
    """From the lengths of the run's first samples, of which each `size` are padded together."""
    padded = sum(size * padded_length(plan, max(taken[start : start + size])) for start in range(0, len(taken), size))
    summary.padding_fraction = 1 - sum(taken) / padded
    longest = f"a {'step' if pads_by_step(plan) else 'micro batch'}'s longest"
    summary.shapes.append(f"padded to {longest if plan.data.varies_in_size else f'{plan.data.seq_length:,}'}")


def _add_sequences(summary: Summary, plan: LanguagePlan, found: Survey, kept: Selection) -> None:
    data, lengths, batch, totals = plan.data, kept.sizes, plan.batch, kept.totals
    rows, fullest = stored_packs(kept, data.seq_length) if data.pack else (kept, totals["most_image_tokens"])
    summary.sequences, summary.truncated = len(rows), found.notes[CUT.problem]
    summary.tokens, summary.longest, summary.most_image_tokens = totals["sum"], totals["most"], fullest or None
    summary.shapes = [f"{totals['sum']:,} tokens, and up to {totals['most']:,} in a sample"]
    if data.varies_in_size:
        size = _padded_together(plan)
        count = min(plan.training.max_steps * batch.global_batch_size, MOST_FOLLOWED)
        taken = [
            lengths[index_at(place, len(lengths), plan.training.seed)] for place in range(-(-count // size) * size)
        ]
        _add_padding(summary, plan, taken, size)
    else:
        summary.padding_fraction = 1 - totals["sum"] / (len(rows) * data.seq_length)
        packed = f"packed into {plural(len(rows), 'sequence')} of" if data.pack else "padded to"
        summary.shapes.append(f"{packed} {data.seq_length:,}")
