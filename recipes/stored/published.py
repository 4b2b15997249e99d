"""A model in Hugging Face's layout, in a folder or on the hub. Only JSON and safetensors are ever read."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from recipes.files.safetensors import Entry
from recipes.spec.architecture import Architecture, Published
from recipes.spec.plan import Plan
from recipes.stored.configs import in_known_form, kind_of
from recipes.stored.hub import CONFIG, Repository, json_object
from recipes.stored.weights import WeightsError, tensors_in

DERIVED = ("rotary_emb.inv_freq", "position_ids")  # tables that older releases stored beside the weights
DENOISER = "model.diffusion_model."  # starts the denoiser's keys, in a file that may hold encoders too
# Empty tensors by which a single file says what its scheduler's config would.
MARKS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}
SAMPLED = 2**16  # bytes of each tensor, for a fingerprint; reading all of them would take minutes


class Stored(NamedTuple):
    """Where a published tensor is."""

    file: Path
    key: str
    entry: Entry


def with_added_tokens(config: dict[str, Any], count: int) -> dict[str, Any]:
    if isinstance(config.get("text_config"), dict):
        config = config | {"text_config": with_added_tokens(config["text_config"], count)}
    return config | {"vocab_size": config["vocab_size"] + count} if type(config.get("vocab_size")) is int else config


@dataclass(frozen=True)
class Source:
    """A model's folder or id, as its library saves it."""

    repository: Repository
    published: Published
    added_tokens: int = field(default=0, kw_only=True)  # its config counts them, and its tensors lack them

    is_single_file: ClassVar = False

    @cached_property
    def folder(self) -> str:
        """Where the model is: in its pipeline's subfolder, or at the top."""
        for folder in dict.fromkeys((self.published.subfolder or "", "")):
            if self.repository.file(folder, CONFIG):
                return folder
        raise self.repository.lacks(os.path.join(self.published.subfolder or "", CONFIG))

    @cached_property
    def config(self) -> dict[str, Any]:
        config = json_object(self.repository.file(self.folder, CONFIG))
        return with_added_tokens(config if self.published.is_own_class else in_known_form(config), self.added_tokens)

    @property
    def is_local(self) -> bool:
        return self.repository.is_local

    def files(self) -> list[Path]:
        """Its safetensors files, which are downloaded if they are on the hub."""
        return [file for part in self.published.parts for file in self._files_of(part)]

    def _files_of(self, part: str) -> list[Path]:
        return self.repository.weights(part or self.folder, self.published.stem)

    def tensors(self) -> dict[str, Stored]:
        files = [
            (part, file) for part in self.published.parts for file in (self._files_of(part) if part else self.files())
        ]
        found = {
            f"{part}.{key}".removeprefix("."): Stored(file, key, entry)
            for part, file in files
            for key, entry in tensors_in(file).items()
        }
        return {name: each for name, each in found.items() if not name.endswith(DERIVED)}

    def fingerprint(self) -> str:
        """A hash of each tensor's name, shape and first values, however they are spread over files."""
        import hashlib  # only here, to keep a dry run quick

        digest = hashlib.sha256()
        for name, (path, _, entry) in sorted(self.tensors().items()):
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


@dataclass(frozen=True)
class SingleFile(Source):
    """A denoiser in one file, under its makers' names. It has no config, so only its size says which model it is."""

    parameters: int
    is_single_file: ClassVar = True

    @cached_property
    def config(self) -> dict[str, Any]:
        name = self.repository.name
        if any(self.published.parts):
            raise WeightsError(f"{name} is one file, and this model has {' and '.join(self.published.parts)}")
        if not self.published.subfolder:
            raise WeightsError(f"{name} is a file, and only a denoiser is read from one")
        if (count := sum(prod(each.entry.shape) for each in self.tensors().values())) != self.parameters:
            raise WeightsError(f"the tensors in {name} have {count:,} parameters, and this model {self.parameters:,}")
        return dict(self.published.config)

    @property
    def is_local(self) -> bool:
        return True

    def files(self) -> list[Path]:
        if not self.repository.name.lower().endswith(".safetensors"):
            raise WeightsError(f"{self.repository.name} is no .safetensors file; pickled weights are never read")
        return [Path(self.repository.name)]

    def tensors(self) -> dict[str, Stored]:
        found = super().tensors()
        return {name: each for name, each in found.items() if name.startswith(DENOISER)} or found

    def others(self) -> list[str]:
        """The first word of the keys that are not the denoiser's."""
        return sorted({name.partition(".")[0] for name in super().tensors().keys() - self.tensors().keys()})


@dataclass(frozen=True)
class Towers(Source):
    """A vision-language model without its projector, from a language model and a model with a vision tower."""

    vision: Repository

    @cached_property
    def _parts(self) -> dict[str, Source]:
        text = Source(self.repository, self.published, added_tokens=self.added_tokens)
        return {"text_config": text, "vision_config": Source(self.vision, self.published)}

    @cached_property
    def config(self) -> dict[str, Any]:
        found = {section: part.config for section, part in self._parts.items()}
        if isinstance(tower := found["vision_config"].get("vision_config"), dict):  # beside a text encoder
            found["vision_config"] = {"model_type": kind_of(self.published.config["vision_config"]), **tower}
        for section, config in found.items():
            if kind_of(config) != (wanted := kind_of(self.published.config[section])):
                raise WeightsError(f"{self._parts[section].repository.name} is {kind_of(config)}, not {wanted}")
        return {**self.published.config, **found}

    @property
    def is_local(self) -> bool:
        return all(part.is_local for part in self._parts.values())

    def files(self) -> list[Path]:
        return [file for part in self._parts.values() for file in part.files()]

    def tensors(self) -> dict[str, Stored]:
        text, vision = (part.tensors() for part in self._parts.values())
        own = [name for name in vision if name.startswith("vision_model.")] or vision  # transformers 5 has no prefix
        tower = {f"vision_tower.{name}": vision[name] for name in own}
        return {f"language_model.{name}": each for name, each in text.items()} | tower


def source_for(architecture: Architecture, name: str, vision: str | None, fetches: bool = True) -> Source | None:
    """The weights that --init-from and --init-vision name. None if no library has the architecture."""
    if not (published := architecture.published()):
        return None
    if os.path.isfile(name):
        return SingleFile(Repository(name), published, architecture.parameters)
    if vision and "init_vision" in architecture.offers:
        return Towers(Repository(name, fetches), published, Repository(vision, fetches))
    return Source(Repository(name, fetches), published)


def source_of(plan: Plan, fetches: bool = True) -> Source | None:
    saving = plan.saving
    found = source_for(plan.architecture, saving.init_from, saving.init_vision, fetches) if saving.init_from else None
    return found and replace(found, added_tokens=getattr(plan.data, "added_tokens", 0))
