"""A model in Hugging Face's layout, in a folder or on the hub. Only JSON and safetensors are ever read."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from recipes.files.safetensors import Entry
from recipes.spec.architecture import Published
from recipes.stored.configs import in_known_form
from recipes.stored.hub import CONFIG, Repository, json_object
from recipes.stored.weights import tensors_in

DERIVED = ("rotary_emb.inv_freq", "position_ids")  # tables that older releases stored beside the weights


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
        return in_known_form(json_object(self.repository.file(self.folder, CONFIG)))

    def files(self) -> list[Path]:
        """Its safetensors files, which are downloaded if they are on the hub."""
        return self.repository.weights(self.folder, self.published.stem)

    def tensors(self) -> dict[str, tuple[Path, Entry]]:
        """The file of each tensor, and its entry in that file's header."""
        found = {name: (file, details) for file in self.files() for name, details in tensors_in(file).items()}
        return {name: place for name, place in found.items() if not name.endswith(DERIVED)}
