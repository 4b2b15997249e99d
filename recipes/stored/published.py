"""A model in Hugging Face's layout, in a folder or on the hub. Only JSON and safetensors are ever read."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from recipes.files.safetensors import Entry
from recipes.spec.architecture import Published
from recipes.stored.configs import in_known_form
from recipes.stored.hub import CONFIG, Repository, json_object
from recipes.stored.weights import WeightsError, tensors_in

DERIVED = ("rotary_emb.inv_freq", "position_ids")  # tables that older releases stored beside the weights
SAMPLED = 2**16  # bytes of each tensor, for a fingerprint; reading all of them would take minutes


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

    def fingerprint(self) -> str:
        """A hash of each tensor's name, shape and first values, however they are spread over files."""
        digest = hashlib.sha256()
        for name, (path, entry) in sorted(self.tensors().items()):
            with open(path, "rb") as file:
                file.seek(entry.start)
                digest.update(
                    repr((name, entry.dtype, entry.shape)).encode() + file.read(min(prod(entry.shape), SAMPLED))
                )
        return digest.hexdigest()

    def require(self, fingerprint: str) -> None:
        if self.fingerprint() != fingerprint:
            raise WeightsError(
                f"{self.repository.name} no longer holds the weights that these adapters were trained on"
            )
