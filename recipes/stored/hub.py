"""Files of a published model, from a folder or from the Hugging Face Hub. What is cached needs no network."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.files.paths import absolute, is_hub_id
from recipes.files.text import DataError, read_text
from recipes.spec.faults import some
from recipes.stored.weights import WeightsError

CONFIG = "config.json"
VARIANTS = ("", ".fp16", ".bf16")
TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model", "vocab.txt")
BESIDE_VOCABULARIES: tuple[str, ...] = ("merges.txt", "special_tokens_map.json", "added_tokens.json", CONFIG)
BESIDE_VOCABULARIES += ("chat_template.jinja", "chat_template.json")
VIDEO_PROCESSOR = "video_preprocessor_config.json"
COMPANIONS = ("generation_config.json", VIDEO_PROCESSOR)  # the files of a language model that an export carries on
PROCESSORS = ("preprocessor_config.json", "processor_config.json")  # these too, if training makes none of its own

_unreachable: set[str] = set()  # the ids that the Hub did not answer for. Each further try would wait as long.
_may_fetch = ContextVar("may_fetch", default=True)


@contextmanager
def fetching(is_allowed: bool) -> Iterator[None]:
    token = _may_fetch.set(is_allowed)
    try:
        yield
    finally:
        _may_fetch.reset(token)


def may_fetch() -> bool:
    return _may_fetch.get()


class NotCachedError(WeightsError):
    """A file is not in the cache, and the Hub was not asked for it or did not answer."""


def cache_folder() -> Path:
    """The Hub's cache, by the rule of huggingface_hub, which a dry run may lack."""
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    named = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE")
    return absolute(os.path.expandvars(named or os.path.join(home, "hub")))


@dataclass(frozen=True)
class Repository:
    name: str  # a folder or an id
    fetches: bool = True  # whether to download what is not cached

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)

    @property
    def cached_at(self) -> Path:
        return cache_folder() / f"models--{self.name.replace('/', '--')}"

    def file(self, folder: str, *names: str) -> Path | None:
        """The first of these files that is at hand, or else the first that can be downloaded."""
        paths = [os.path.join(folder, name) for name in names]
        return self._at_hand(paths) or next(filter(None, map(self._download, paths)), None)

    def weights(self, folder: str, stem: str) -> list[Path]:
        """The safetensors files of a model."""
        for variant in VARIANTS:
            found = self.file(folder, f"{stem}.safetensors.index{variant}.json", f"{stem}{variant}.safetensors")
            if found:
                return self._shards(folder, found) if found.suffix == ".json" else [found]
        advice = "; pickled weights (.bin, .pt, .ckpt) are never read"
        raise self.lacks(os.path.join(folder, f"{stem}.safetensors"), advice)

    def model(self, folder: str, stem: str) -> tuple[Path, str | None]:
        """The folder on this machine that has a model's config and weights, and their variant, such as fp16."""
        if not self.file(folder, CONFIG):
            raise self.lacks(os.path.join(folder, CONFIG))
        first = self.weights(folder, stem)[0]
        return first.parent, next((each[1:] for each in VARIANTS if each and each in first.name), None)

    def tokenizer(self, folder: str = "") -> Path:
        """The folder on this machine that has a tokenizer. Given an id, transformers would ask the Hub about it."""
        if self.is_local:
            return Path(self.name, folder)
        vocabularies = [os.path.join(folder, name) for name in VOCABULARIES]
        if not (self._at_hand(vocabularies) and self._at_hand([os.path.join(folder, TOKENIZER_CONFIG)])):
            for name in (*VOCABULARIES, *BESIDE_VOCABULARIES, TOKENIZER_CONFIG):  # the last marks it as whole
                self.file(folder, name)
            if not (self._may_ask or self.file(folder, TOKENIZER_CONFIG)):
                raise self.lacks(os.path.join(folder, TOKENIZER_CONFIG))
        if not (found := self._at_hand(vocabularies)):
            raise self.lacks(vocabularies[0])
        return found.parent

    def processor(self, folder: str = "") -> Path:
        """The folder on this machine that has the processor of a model that takes images."""
        if not [name for name in (VIDEO_PROCESSOR, *PROCESSORS) if self.file(folder, name) and name in PROCESSORS]:
            raise self.lacks(PROCESSORS[0])
        return self.tokenizer(folder)

    def lacks(self, name: str, advice: str = "") -> WeightsError:
        if self.is_local or self._may_ask:
            return WeightsError(f"{self.name} has no {name}{advice}")
        why = ", and the Hugging Face Hub cannot be reached" if self.fetches and _may_fetch.get() else ""
        return NotCachedError(f"{name} of {self.name} is not in the cache {cache_folder()}{why}")

    def _shards(self, folder: str, index: Path) -> list[Path]:
        shards = json_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise WeightsError(f"{index} has no weight_map")
        found = {name: self.file(folder, name) for name in sorted(set(map(str, shards.values())))}
        if absent := [name for name, path in found.items() if not path]:
            raise self.lacks(some(absent), f", which {index.name} names")
        return list(filter(None, found.values()))

    @property
    def _may_ask(self) -> bool:
        return self.fetches and _may_fetch.get() and self.name not in _unreachable

    @property
    def _revision(self) -> str | None:
        """The commit that the cache holds. All files come from it, even if the model has changed since."""
        main = self.cached_at / "refs" / "main"
        return main.read_text().strip() if os.path.isfile(main) else None

    def _at_hand(self, paths: Iterable[str]) -> Path | None:
        if not (self.is_local or is_hub_id(self.name)):
            raise WeightsError(f"{self.name} is neither a folder nor a Hugging Face id")
        root = Path(self.name) if self.is_local else self.cached_at / "snapshots" / str(self._revision)
        return next((root / path for path in paths if os.path.isfile(root / path)), None)

    def _download(self, path: str) -> Path | None:
        known_absent = self.cached_at / ".no_exist" / str(self._revision) / path
        if self.is_local or not self._may_ask or os.path.exists(known_absent):
            return None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise WeightsError(f"{self.name} is not a folder, and an id needs `pip install huggingface_hub`") from None
        try:
            return Path(hf_hub_download(self.name, path, revision=self._revision, cache_dir=cache_folder()))
        except errors.LocalEntryNotFoundError as error:
            # A mirror's plain 404 comes this way too.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) != 404:
                _unreachable.add(self.name)
        except errors.EntryNotFoundError:
            pass
        except (OSError, ValueError) as error:
            hint = getattr(error, "strerror", None) or "a gated model needs its licence accepted and HF_TOKEN set"
            raise WeightsError(f"cannot fetch {path} of {self.name} ({type(error).__name__}); {hint}") from None
        return None


def json_object(path: Any) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, most_bytes=2**27))
    except (DataError, ValueError, RecursionError) as error:
        raise WeightsError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise WeightsError(f"{path} is not a JSON object")
    return content
