"""What a run makes of several sources of --data together."""

from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any

from recipes.datasets.summary import Summary
from recipes.spec.faults import plural, refusal
from recipes.spec.plan import Plan


def combined(plan: Plan[Any, Any], parts: Sequence[Summary]) -> Summary:
    """An epoch of the mixture has as many sequences as its sources together."""
    sources = plan.data.sources
    if len({part.is_stream for part in parts}) > 1:
        stream, other = (
            next(s.path for s, p in zip(sources, parts, strict=True) if p.is_stream == on) for on in (1, 0)
        )
        message = f"{stream} is one stream of tokens, and {other} has chats, so their batches would differ in form"
        raise refusal("data", message, "mix one kind; or give --pack, under which each document is a sample")
    shares = [source.draws / sum(each.draws for each in sources) for source in sources]
    paddings = [part.padding_fraction for part in parts]
    whole = Summary(
        samples=_total(part.samples for part in parts),
        left_out=_total(part.left_out for part in parts),
        is_whole=all(part.is_whole for part in parts),
        validation_samples=sum(part.validation_samples for part in parts),
        sequences=_total(part.sequences for part in parts),
        tokens=_total(part.tokens for part in parts),
        longest=max(part.longest or 0 for part in parts) if all(part.longest for part in parts) else None,
        most_image_tokens=max(part.most_image_tokens or 0 for part in parts) or None,
        truncated=_total(part.truncated for part in parts),
        for_ranks=lambda: [part.for_ranks() for part in parts],
        previews=lambda: filter(None, chain.from_iterable(zip_longest(*(part.previews() for part in parts)))),
    )
    if None not in paddings and not plan.data.varies_in_size:  # or a batch's padding depends on all its sources
        whole.padding_fraction = sum(share * (each or 0) for share, each in zip(shares, paddings, strict=True))
    for source, share, part in zip(sources, shares, parts, strict=True):
        whole.notes += [(f"in {source.path}, {message}", fix, *rest) for message, fix, *rest in part.notes]
        facts = [plural(part.samples or 0, "sample")]
        if part.sequences:
            facts.append(
                f"{share * plan.training.max_steps * plan.batch.global_batch_size / part.sequences:.3g} epochs"
            )
        whole.shapes.append(f"{100 * share:.3g}% from {source.path} ({', '.join([*facts, *part.shapes])})")
    return whole


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))
