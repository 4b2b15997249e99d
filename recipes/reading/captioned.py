"""Reads the data of a diffusion model, and works out what a run makes of it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from math import prod

from recipes.datasets.cache import Cache
from recipes.datasets.folder import Folder
from recipes.datasets.images import cropped, open_rgb
from recipes.datasets.media import CROPPED, STORED, UNENCODED, Media, Raw
from recipes.datasets.reader import Facts, Note, refuse
from recipes.datasets.selection import Selection, checked
from recipes.datasets.summary import ShownImage, Summary
from recipes.datasets.survey import Survey
from recipes.files.paths import is_hub_id
from recipes.files.text import DataError
from recipes.models.denoiser import DenoiserPlan
from recipes.spec.faults import Findings, plural, some
from recipes.spec.fixes import drop
from recipes.spec.options import flag
from recipes.spec.work import FP32
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError

CHECKED_BYTES = 2**30  # of stored features, which can run to terabytes
THUMBNAIL = (256, 256)
CUT = Note("with a caption longer than --text-length, which is cut", "shorten them, or put what matters first")


class Counted(Media):
    """Also counts the tokens of captions, if their tokenizer is at hand."""

    def __init__(self, plan: DenoiserPlan) -> None:
        super().__init__(plan)
        self.cut, self.counts_with = _caption_cutter(plan)

    def examine(self, index: int) -> Facts:
        sample, facts = self.examined(index)
        if isinstance(sample, Raw) and self.cut and self.cut(sample.caption) != sample.caption:
            facts.notes.append(CUT)
        return facts


def summarize(plan: DenoiserPlan, held_out: bool) -> Summary:
    data, media = plan.data, Counted(plan)
    sample_bytes = FP32 * sum(map(prod, media.shapes.values()))
    found, kept, summary = checked(media, held_out, max(CHECKED_BYTES // sample_bytes, 1) if data.encoded else None)
    refuse(_unsuited(plan, media, found))
    if held_out and data.encoded and not found.kinds[STORED]:
        refuse([("the samples are not encoded, and those of --data are", "run `megarecipes prepare` on them too")])
    if count := found.kinds[UNENCODED]:
        lacking = (
            f"{count:,} of the {plural(count + found.kinds[STORED], 'record')} read lack {' or '.join(media.shapes)}"
        )
        message = f"{lacking}, so their {media.noun}s and captions are encoded at every step"
        summary.notes.append((message, "encode them once, with `megarecipes prepare`", "encoded"))
    summary.sequences, summary.shapes = summary.samples, list(_shapes(media, found, kept))
    if summary.is_whole and media.cut and not found.kinds[STORED]:
        summary.truncated = found.notes[CUT.problem]
    summary.has_masks = isinstance(media.source, Folder) and media.source.masks > 0
    summary.previews = lambda: (_shown(media, index) for index in kept.places)
    return summary


def _unsuited(plan: DenoiserPlan, media: Media, found: Survey) -> Findings:
    data = plan.data
    if data.encoded and plan.was_given("encoded") and found.kinds and not found.kinds[STORED]:
        yield f"--encoded needs {' and '.join(media.shapes)}, which {data.path} lacks", drop("encoded")
    if (
        found.kinds[UNENCODED]
        and data.encoded
        and data.encoders
        and not (os.path.isdir(data.encoders) or is_hub_id(data.encoders))
    ):
        yield f"--encoders {data.encoders} does not exist, and some records lack features", "correct it"
    if found.kinds[STORED]:
        too_late = [
            "caption_dropout",
            "control_data",
            *([] if isinstance(media.source, Cache) else ["trigger", "buckets"]),
        ]
        for name in filter(plan.settings.get, too_late):
            yield (
                f"{flag(name)} has no effect on samples that are encoded already",
                f"drop {flag(name)}, or train on the originals",
            )


def _shapes(media: Media, found: Survey, kept: Selection) -> Iterator[str]:
    if len(media.sizes) == 1:
        yield "{} x {}".format(*media.sizes[0])
    else:
        counts = Counter({key: len(each) for key, each in kept.buckets.members.items()} if kept.sizes else found.sizes)
        sizes = {each: " x ".join(map(str, media.sizes[each])) for each in counts}
        yield ", ".join(f"{count:,} at {sizes[each]}" for each, count in counts.most_common())
    if media.frames > 1:
        fewer = " unless a third number says fewer" if any(len(size) > 2 for size in media.sizes) else ""
        yield f"the first {media.frames} frames{fewer}" + (
            f", at {media.rate} a second" if not media.data.encoded else ""
        )
    if found.is_whole and not found.kinds[STORED]:
        yield f"{found.kinds[CROPPED]:,} cropped"
    if isinstance(media.source, Folder) and media.source.masks:
        yield f"{plural(media.source.masks, 'mask')} on the loss"
    if more := len(media) - len(media.source):
        yield f"{more:,} for further captions"
    if isinstance(media.source, Folder) and media.source.repeats:
        yield "with " + some([f"{count} repeats of {name}" for name, count in media.source.repeats.items()])


def _shown(media: Counted, index: int) -> ShownImage:
    from PIL import Image

    sample, facts = media.examined(index)
    height, width, *_ = media.sizes[facts.size]
    size = height, width
    if not isinstance(sample, Raw):
        return ShownImage(None, *size, facts.place)
    # An edit is shown as its reference images, and then its result.
    pictures = [cropped(each, size) for each in (*map(open_rgb, sample.references), media.frames_of(sample, 1)[0])]
    picture = Image.new("RGB", (size[1] * len(pictures), size[0]))
    for place, each in enumerate(pictures):
        picture.paste(each, (place * size[1], 0))
    picture.thumbnail(THUMBNAIL)
    return ShownImage(media.cut(sample.caption) if media.cut else sample.caption, *size, str(sample.file), picture)


def _caption_cutter(plan: DenoiserPlan) -> tuple[Callable[[str], str] | None, str | None]:
    """A function that gives as much of a caption as the model takes, and what tells it from others."""
    room = plan.data.text_length - plan.architecture.markup_tokens(plan.data)
    if plan.data.encoders is None:  # a tiny model has a token for each byte, and an end
        return lambda caption: caption.encode()[: room - 1].decode(errors="ignore"), "bytes"
    if plan.data.encoded or not (find_spec("tokenizers") and find_spec("jinja2")):
        return None, None
    from recipes.datasets.text.vocabulary import caption_tokenizer, digest_of

    try:
        tokenizer = caption_tokenizer(
            Repository(plan.data.encoders, fetches=False).tokenizer(plan.architecture.caption_tokenizer)
        )
    except (DataError, WeightsError):
        return None, None

    def cut(caption: str) -> str:
        words = tokenizer.encode(caption, add_special_tokens=False).offsets
        kept = room - tokenizer.num_special_tokens_to_add(False)
        return caption if len(words) <= kept else caption[: words[kept][0]].rstrip()

    return cut, digest_of(tokenizer)
