"""A model in Hugging Face's layout, in a folder or on the hub. Only JSON and safetensors are ever read."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from recipes.files.safetensors import Entry
from recipes.spec.architecture import Published
from recipes.stored.hub import CONFIG, Repository, json_object
from recipes.stored.weights import tensors_in

DERIVED = ("rotary_emb.inv_freq", "position_ids")  # tables that older releases stored beside the weights
ROPE_TYPES = ("default", "mrope", "linear", "llama3")  # those that change nothing but the frequencies


@dataclass(frozen=True)
class Source:
    repository: Repository
    published: Published

    @cached_property
    def folder(self) -> str:
        """Where the model is: in its pipeline's subfolder, or at the top."""
        for folder in dict.fromkeys((self.published.subfolder or "", "")):
            if self.repository.file(folder, CONFIG):
                return folder
        raise self.repository.lacks(os.path.join(self.published.subfolder or "", CONFIG))

    @cached_property
    def config(self) -> dict[str, Any]:
        return json_object(self.repository.file(self.folder, CONFIG))

    def files(self) -> list[Path]:
        """Its safetensors files, which are downloaded if they are on the hub."""
        return self.repository.weights(self.folder, self.published.stem)

    def tensors(self) -> dict[str, tuple[Path, Entry]]:
        """The file of each tensor, and its entry in that file's header."""
        found = {name: (file, details) for file in self.files() for name, details in tensors_in(file).items()}
        return {name: place for name, place in found.items() if not name.endswith(DERIVED)}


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
