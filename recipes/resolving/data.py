"""The options that follow from what is at --data."""

from collections.abc import Iterator, Mapping
from typing import Any

from recipes.datasets.cache import is_cache, read_manifest
from recipes.datasets.indexed import token_prefix
from recipes.datasets.media import holds_features
from recipes.datasets.text.documents import holds_plain_text
from recipes.spec.data import DATA_VERSION, FIXED_LENGTH, Captioned, Data, Text, TextOrConversations
from recipes.spec.faults import RecipeError
from recipes.spec.options import make_part
from recipes.stored.checkpoints import last_checkpoint


def implied_by_data(kind: type[Data], settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each option's name, its value and the reason. The caller puts each in `settings` before it asks for the next."""
    if issubclass(kind, Text) and token_prefix(make_part(kind, settings).location):
        yield from [("text_only", True, "--data")] if issubclass(kind, TextOrConversations) else []
        return
    yield "data_version", _version(settings["resume"]), "a new run"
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


def _version(resumed: str | None) -> int:
    """A resumed run reads its data as it did before. The rules name a checkpoint that cannot be read."""
    try:
        checkpoint = last_checkpoint(resumed) if resumed else None
        return checkpoint.plan.data.data_version if checkpoint and checkpoint.plan.data.path else DATA_VERSION
    except RecipeError:
        return DATA_VERSION


def _has_buckets(data: Captioned) -> bool:
    try:
        return is_cache(data.location) and bool(read_manifest(data.location).buckets)
    except RecipeError:
        return False
