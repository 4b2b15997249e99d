"""The options that follow from what is at --data."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.datasets.cache import is_cache, read_manifest
from recipes.datasets.hub import fetched
from recipes.datasets.indexed import token_prefix
from recipes.datasets.media import holds_features, references_in
from recipes.datasets.summary import Summary
from recipes.datasets.text.documents import holds_pairs, holds_plain_text
from recipes.files.memo import remembered
from recipes.files.paths import is_hub_id
from recipes.files.text import DataError
from recipes.reading import summarize
from recipes.reading.text import vocabulary_of
from recipes.spec.data import FIXED_LENGTH, Captioned, Data, Text, TextOrConversations, weighted
from recipes.spec.faults import RecipeError, some
from recipes.spec.options import make_part
from recipes.spec.plan import Plan
from recipes.spec.settings import Implied
from recipes.stored.hub import Repository, cache_folder, may_fetch
from recipes.stored.weights import WeightsError

if TYPE_CHECKING:
    from recipes.datasets.text.vocabulary import Vocabulary

FILE_NAME = re.compile(r"\.(jsonl?|txt|csv|tar|parquet|arrow|tfrec\w*|bin|idx|toml)$", re.IGNORECASE)


def with_hub_data(given: Mapping[str, Any]) -> dict[str, Any]:
    """--data and --val-data, with a folder for each id of the Hub in them."""

    def local(name: str, held_out: bool) -> str:
        # A path with a slip in it must not be sent to the Hub.
        if not is_hub_id(name) or os.path.exists(name.partition("/")[0]) or FILE_NAME.search(name):
            return name
        home = cache_folder().parent / "megarecipes-data"
        return remembered(("hub data", name, held_out), lambda: str(fetched(name, home, held_out, may_fetch())))

    found = {}
    for option in filter(given.get, ("data", "val_data")):
        named = weighted(given[option]) or [(given[option], "")]
        found[option] = ",".join(local(name, option != "data") + (weight and f"={weight}") for name, weight in named)
    return found


def implied_by_data(kind: type[Data], settings: Mapping[str, Any], edits: bool) -> Iterator[tuple[str, Any, str]]:
    """Each option's name, its value and the reason. The caller puts each in `settings` before it asks for the next."""
    paths = [Path(source.path) for source in make_part(kind, settings).sources]
    if issubclass(kind, Text) and all(map(token_prefix, paths)):
        yield from [("text_only", True, "--data")] if issubclass(kind, TextOrConversations) else []
        return
    data = make_part(kind, settings)
    if isinstance(data, Captioned):
        yield "encoded", all(holds_features(path, data.data_encoding) for path in paths), "--data"
        yield "buckets", any(map(_has_buckets, paths)), "--data"
        if edits and not data.control_data and (count := references_in(data)) is not None:
            yield "references", count, "--data"
    elif isinstance(data, Text):
        is_plain = holds_plain_text(data)
        if isinstance(data, TextOrConversations):
            yield "text_only", bool(is_plain), "--data"
        if is_plain is False and holds_pairs(data):
            yield "objective", "dpo", "chosen and rejected answers in --data"
        if is_plain is False and not any(map(settings.get, FIXED_LENGTH)):
            yield "pack", False, "chats in --data"


def measured(plan: Plan, exact: bool = False) -> dict[str, int | None]:
    """The figures of the data's summary that a plan follows from. None where it cannot be read; the rules say why."""

    def read() -> dict[str, int | None]:
        fetch_tokenizer(plan)
        summary = Summary()
        with contextlib.suppress(RecipeError, ImportError):  # a login node's Python may lack Pillow
            summary = summarize(plan, exact=exact)
        return {name: getattr(summary, name) for name in ("sequences", "tokens", "longest", "most_image_tokens")}

    return remembered(("measured", plan.data.path, exact), read)


def implied_by_added_tokens(plan: Plan[Any, Any]) -> Implied:
    def read() -> int:
        fetch_tokenizer(plan)
        with contextlib.suppress(WeightsError, DataError, ImportError):  # the rules say why
            from recipes.datasets.text.vocabulary import ROUND_VOCABULARY, read_tokenizer, rows_to_add

            folder = Repository(plan.data.tokenizer, fetches=False).tokenizer()
            multiple = plan.parallelism.tp if plan.hardware.is_cpu else ROUND_VOCABULARY
            return rows_to_add(read_tokenizer(folder / "tokenizer.json"), plan.architecture.vocabulary, multiple)
        return 0

    data = plan.data
    if not (isinstance(data, Text) and data.tokenizer and (plan.was_given("tokenizer") or plan.was_given("init_from"))):
        return {}
    rows = remembered(("added tokens", data.tokenizer, plan.architecture.vocabulary), read)
    return {"added_tokens": (rows, "the tokenizer's added tokens")} if rows else {}


def implied_by_unlearned_tokens(plan: Plan[Any, Any]) -> Implied:
    """Adapters alone cannot learn a token that the model has never seen, such as the marks of another template."""
    data = plan.data
    if not isinstance(data, Text) or "language" in plan.tuning.freeze or not data.tokenizer:
        return {}

    def read() -> dict[int, str]:
        fetch_tokenizer(plan)
        with contextlib.suppress(RecipeError):  # the rules say why
            if vocabulary := vocabulary_of(plan)[0]:
                return vocabulary.unlearned(_own_vocabulary(plan) or vocabulary, holds_plain_text(data) is False)
        return {}

    key = "unlearned", plan.saving.init_from, data.path, data.tokenizer, data.chat_template, data.family_markup
    found = remembered(key, read)
    reason = f"{some(list(found.values()))}, which the model has not learned"
    return {"lora_tokens": (tuple(map(str, found)), reason)} if found else {}


def _own_vocabulary(plan: Plan[Any, Any]) -> "Vocabulary | None":
    """That of --init-from, where --tokenizer is another."""
    if plan.data.tokenizer == plan.saving.init_from:
        return None
    fetch_tokenizer(own := replace(plan, data=replace(plan.data, tokenizer=plan.saving.init_from)))
    return vocabulary_of(own)[0]


def fetch_tokenizer(plan: Plan) -> None:
    """Fetch the tokenizer if that can be done, so that the data can be tried on it. A failure is named later."""
    data = plan.data
    if isinstance(data, Text) and data.tokenizer and not all(token_prefix(Path(each.path)) for each in data.sources):
        with contextlib.suppress(WeightsError):
            Repository(data.tokenizer).tokenizer()


def _has_buckets(path: Path) -> bool:
    try:
        return is_cache(path) and bool(read_manifest(path).buckets)
    except RecipeError:
        return False
