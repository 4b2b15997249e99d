"""The options that follow from what is at --data."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from recipes.datasets.cache import is_cache, read_manifest, source_digest
from recipes.datasets.indexed import token_prefix
from recipes.datasets.media import holds_features
from recipes.datasets.text.documents import holds_plain_text
from recipes.reading import summarize
from recipes.spec.data import DATA_VERSION, FIXED_LENGTH, Captioned, Data, Text, TextOrConversations
from recipes.spec.faults import RecipeError
from recipes.spec.options import make_part
from recipes.spec.plan import Plan
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError

_counts: dict[object, int] = {}  # one command resolves many plans


def implied_by_data(kind: type[Data], settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each option's name, its value and the reason. The caller puts each in `settings` before it asks for the next."""
    if issubclass(kind, Text) and token_prefix(make_part(kind, settings).location):
        yield from [("text_only", True, "--data")] if issubclass(kind, TextOrConversations) else []
        return
    yield "data_version", DATA_VERSION, "a new run"
    data = make_part(kind, settings)
    if isinstance(data, Captioned):
        yield "encoded", holds_features(data.location, data.data_encoding), "--data"
        yield "buckets", _has_buckets(data), "--data"
    elif isinstance(data, Text):
        is_plain = holds_plain_text(data)
        if isinstance(data, TextOrConversations):
            yield "text_only", bool(is_plain), "--data"
        if is_plain is False and data.data_version > 1 and not any(map(settings.get, FIXED_LENGTH)):
            yield "pack", False, "chats in --data"


def sequences_of(plan: Plan) -> int | None:
    """The places in a batch that an epoch fills. None for data that cannot be counted, which the rules then name."""
    data = plan.data
    if (key := (data, plan.architecture, source_digest(data.location))) not in _counts:
        if isinstance(data, Text) and data.tokenizer:
            with contextlib.suppress(WeightsError):
                Repository(data.tokenizer).tokenizer()
        try:
            count = summarize(plan).sequences
        except RecipeError:
            return None
        if count is None:
            return None
        _counts[key] = count
    return _counts[key]


def _has_buckets(data: Captioned) -> bool:
    try:
        return is_cache(data.location) and bool(read_manifest(data.location).buckets)
    except RecipeError:
        return False
