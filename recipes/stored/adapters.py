"""A LoRA adapter as peft or diffusers saves it."""

import json
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from recipes.files.safetensors import read_metadata
from recipes.spec.architecture import Architecture
from recipes.spec.faults import some
from recipes.stored.foreign_adapters import PREFIXES, converted
from recipes.stored.hub import json_object
from recipes.stored.weights import FLOATS, WeightsError, tensors_in

CONFIG = "adapter_config.json"
FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
PREFIX = re.compile(r"^(base_model\.model|transformer|unet)\.")
DOWN = re.compile(r"(.*)\.(lora_A|lora\.down)\.weight")
TOKENS = "token_adapter.trainable_tokens_delta"  # peft's name for the trained rows of a layer
UPS = {"lora_A": "lora_B", "lora.down": "lora.up"}
# peft's settings under which an adapter is more than the product of its matrices, added to the published weights.
VARIANTS = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "loftq_config")
CHANGE_THE_BASE = ("pissa", "olora", "corda")


class Layer(NamedTuple):
    """The keys of one layer's two matrices, and the factor of their product."""

    down: str
    up: str
    scale: float


class Adapter:
    """Raises WeightsError for one that cannot be read, or that is not plain LoRA."""

    def __init__(self, path: str, model: Architecture) -> None:
        files = [Path(path, name) for name in FILES] + [Path(path)]
        if not (file := next(filter(Path.is_file, files), None)):
            raise WeightsError(f"{path} is no file, and has neither {' nor '.join(FILES)}")
        self.file, self.entries = file, tensors_in(file)
        if any(key.startswith(PREFIXES) for key in self.entries):
            if not (loader := getattr(model, "adapter_loader", None)):
                raise WeightsError(f"{file} has the keys of an image model's adapter")
            self.file = converted(file, loader)
            self.entries = tensors_in(self.file)
        variants = [name for name in VARIANTS if self.config.get(name)]
        variants += [name for name in CHANGE_THE_BASE if str(self.config.get("init_lora_weights")).startswith(name)]
        if variants:
            raise WeightsError(f"{file} is not plain LoRA: it has {some(variants)}")
        if quantized := [key for key, entry in self.entries.items() if entry.dtype not in FLOATS]:
            raise WeightsError(f"{file} has the quantized {some(quantized, most=3)}")
        downs = filter(None, map(DOWN.fullmatch, self.entries))
        self.layers = {PREFIX.sub("", each[1]): self._layer(each) for each in downs}
        if not self.layers:
            raise WeightsError(f"{file} has no LoRA matrices")
        paired = {key for layer in self.layers.values() for key in layer[:2]}
        others = {PREFIX.sub("", key): key for key in self.entries if key not in paired}
        self.whole = {name: key for name, key in others.items() if not name.endswith(TOKENS)}  # trained in full
        self.rows = {name.removesuffix(f".{TOKENS}"): key for name, key in others.items() if name.endswith(TOKENS)}
        self.token_ids = {name: self._token_ids(name, key) for name, key in self.rows.items()}

    @cached_property
    def config(self) -> dict[str, Any]:
        """peft's settings. diffusers keeps them in the file, if at all."""
        if self.file.name == FILES[0]:
            return json_object(self.file.with_name(CONFIG))
        try:
            settings = json.loads(read_metadata(self.file).get("lora_adapter_metadata", "{}"))
            return {PREFIX.sub("", key): value for key, value in settings.items()}
        except (ValueError, TypeError, AttributeError):
            raise WeightsError(f"the settings in the header of {self.file} are no JSON object") from None

    def shape(self, name: str) -> tuple[int, int]:
        """That of the weight which a layer's matrices are added to."""
        return self.entries[self.layers[name].up].shape[0], self.entries[self.layers[name].down].shape[1]

    def rank_in(self, architecture: Architecture, separate: bool) -> int:
        """The least rank at which our layers hold it exactly, with --lora-separate or without.

        An adapter of ours needs a row for each distinct row of the first matrices that it stands for, but for zeros.
        """
        rows: dict[str, set[bytes]] = defaultdict(set)
        with open(self.file, "rb") as file:
            for name, layer in self.layers.items():
                entry = self.entries[layer.down]
                file.seek(entry.start)
                matrix = [file.read((entry.end - entry.start) // entry.shape[0]) for _ in range(entry.shape[0])]
                for part in architecture.parts_of(name):
                    rows[name if separate else part.ours].update(filter(any, matrix))
        return max([1, *map(len, rows.values())])

    def _token_ids(self, layer: str, key: str) -> list[int]:
        """The tokens of a layer's rows. A tied output layer has those of the embeddings."""
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((each for name, each in ids.items() if layer.endswith(name)), next(iter(ids.values()), None))
        if not (isinstance(ids, list) and {*map(type, ids)} == {int} and (len(ids),) == self.entries[key].shape[:1]):
            raise WeightsError(f"the trainable_token_indices of {self.file} do not match its rows for {layer}")
        return ids

    def _layer(self, down: re.Match[str]) -> Layer:
        name, up = PREFIX.sub("", down[1]), f"{down[1]}.{UPS[down[2]]}.weight"
        first, second = self.entries[down[0]].shape, self.entries[up].shape if up in self.entries else ()
        if not (len(first) == len(second) == 2 and first[0] == second[1] and all(first)):
            raise WeightsError(f"{self.file} has no pair of matrices for {name}")
        try:
            patterns = (self.config.get("alpha_pattern") or {}).items()
            own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
            alpha = next(own, self.config.get("lora_alpha", first[0]))
            return Layer(down[0], up, alpha / first[0] ** (0.5 if self.config.get("use_rslora") else 1))
        except (TypeError, AttributeError, re.error):
            raise WeightsError(f"the settings of {self.file} have no usable lora_alpha or alpha_pattern") from None


def adapters_at(path: str, model: Architecture) -> dict[str, Adapter]:
    """The adapter of each of a model's parts. Of a model that is one network, that part is empty.

    Those of two experts are in subfolders, as we export them, or have `high` and `low` in their names.
    """
    published, found = model.published(), {}
    if not (published and any(published.parts)):
        return {"": Adapter(path, model)}
    for part, word in zip(published.parts, ("high", "low"), strict=True):
        named = [each for each in Path(path).glob("*.safetensors") if re.search(f"(?<![a-z]){word}", each.name.lower())]
        if len(files := list(Path(path, part).glob("*.safetensors")) or named) != 1:
            raise WeightsError(
                f"each expert needs an adapter, and {path} is no folder with one in {part}/ or with {word} in its name"
            )
        found[part] = Adapter(str(files[0]), model)
    return found
