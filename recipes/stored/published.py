"""A model in Hugging Face's layout, in a folder or on the hub. Only JSON and safetensors are ever read."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from recipes.files.paths import is_hub_id
from recipes.files.safetensors import Entry
from recipes.files.text import DataError, read_text
from recipes.spec.architecture import Published
from recipes.stored.weights import WeightsError, tensors_in

CONFIG = "config.json"
DERIVED = ("rotary_emb.inv_freq", "position_ids")  # tables that older releases stored beside the weights
ROPE_TYPES = ("default", "mrope", "linear", "llama3")  # those that change nothing but the frequencies


@dataclass(frozen=True)
class Source:
    name: str  # a folder or an id
    published: Published

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)

    @cached_property
    def folder(self) -> str:
        """Where the model is: in its pipeline's subfolder, or at the top."""
        if not (self.is_local or is_hub_id(self.name)):
            raise WeightsError(f"{self.name} is neither a folder nor a Hugging Face id")
        for folder in dict.fromkeys((self.published.subfolder or "", "")):
            if self._file(folder, CONFIG):
                return folder
        raise WeightsError(f"{self.name} has no {os.path.join(self.published.subfolder or '', CONFIG)}")

    @cached_property
    def config(self) -> dict[str, Any]:
        return _json(self._file(self.folder, CONFIG))

    def files(self) -> list[Path]:
        """Its safetensors files, which are downloaded if they are on the hub."""
        stem = self.published.stem
        for variant in ("", ".fp16", ".bf16"):
            if index := self._file(self.folder, f"{stem}.safetensors.index{variant}.json"):
                shards = _json(index).get("weight_map")
                if not isinstance(shards, dict):
                    raise WeightsError(f"{index} has no weight_map")
                found = {name: self._file(self.folder, name) for name in sorted(set(map(str, shards.values())))}
                if absent := [name for name, path in found.items() if not path]:
                    raise WeightsError(f"{self.name} lacks {', '.join(absent)}, which {index.name} names")
                return list(filter(None, found.values()))
            if single := self._file(self.folder, f"{stem}{variant}.safetensors"):
                return [single]
        raise WeightsError(f"{self.name} has no {stem}.safetensors; pickled weights (.bin, .pt, .ckpt) are never read")

    def tensors(self) -> dict[str, tuple[Path, Entry]]:
        """The file of each tensor, and its entry in that file's header."""
        found = {name: (file, details) for file in self.files() for name, details in tensors_in(file).items()}
        return {name: place for name, place in found.items() if not name.endswith(DERIVED)}

    def _file(self, folder: str, name: str) -> Path | None:
        if self.is_local:
            return path if os.path.isfile(path := Path(self.name, folder, name)) else None
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise WeightsError(f"{self.name} is not a folder, and an id needs `pip install huggingface_hub`") from None
        try:
            return Path(hf_hub_download(self.name, name, subfolder=folder or None))
        except (OSError, ValueError) as error:
            # Without a network, a file that the model lacks looks like one that is not cached.
            unreachable = isinstance(error, errors.LocalEntryNotFoundError) and (name, folder) == (CONFIG, "")
            if isinstance(error, errors.EntryNotFoundError) and not unreachable:
                return None
            hint = "a gated model needs its licence accepted and HF_TOKEN set"
            raise WeightsError(f"cannot fetch {name} of {self.name} ({type(error).__name__}); {hint}") from None


def _json(path: Any) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, most_bytes=2**27))
    except (DataError, ValueError, RecursionError) as error:
        raise WeightsError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise WeightsError(f"{path} is not a JSON object")
    return content


def own_config(published: Published, config: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = config.get(published.within or "")
    return inner if isinstance(inner, dict) else config


def differences(published: Published, config: Mapping[str, Any]) -> list[str]:
    """How a config differs from the architecture's.

    A key that it lacks passes, since only the library knows its default.
    """
    found = list(_differences(published.config, own_config(published, config), ""))
    text = config.get("text_config")
    scaling = (text if isinstance(text, dict) else config).get("rope_scaling")
    if isinstance(scaling, dict) and (kind := scaling.get("rope_type", scaling.get("type"))) not in ROPE_TYPES:
        found.append(f"rope_scaling is {kind}, not one of {', '.join(ROPE_TYPES)}")
    if config.get("quantization_config"):
        found.append("it is quantized")
    return found


def _differences(wanted: Mapping[str, Any], config: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in wanted.items():
        # Older configs have the decoder's keys at the top.
        found = config.get(key, config if key == "text_config" else value)
        if isinstance(value, dict) and isinstance(found, dict):
            yield from _differences(value, found, f"{prefix}{key}.")
        elif (list(found) if isinstance(found, tuple) else found) != value:
            yield f"{prefix}{key} is {str(found)[:80]}, not {value}"
