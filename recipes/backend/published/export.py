"""From a checkpoint to a folder that transformers or diffusers loads. One process does it, a shard at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from recipes.backend.published.base import published_model
from recipes.backend.published.importing import PublishedTiles
from recipes.backend.published.links import Link
from recipes.backend.weights.files import StoredTiles, write_tensors
from recipes.backend.weights.tiles import MOMENTS, SPARE, WEIGHT
from recipes.files.atomic import drafted, write_json
from recipes.stored.checkpoints import Checkpoint
from recipes.stored.weights import WeightsError

SHARD_BYTES = 5 * 10**9
ADAPTER = "adapter"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(checkpoint: Checkpoint, folder: Path, dtype: str | None = None, adapter_only: bool = False) -> list[str]:
    """Write the checkpoint's model to a folder, which appears once it is whole. Returns what had to be left out."""
    try:
        with drafted(folder) as draft:
            draft.mkdir(parents=True)
            return Exporter(checkpoint, dtype, adapter_only).write(draft)
    except OSError as error:
        raise WeightsError(f"cannot write {folder}: {error.strerror}") from None


class Exporter:
    def __init__(self, checkpoint: Checkpoint, dtype: str | None, adapter_only: bool) -> None:
        self.stored, self.plan = StoredTiles(checkpoint), checkpoint.plan
        self.model = published_model(self.plan, checkpoint.manifest["published"])
        self.dtype = DTYPES[dtype] if dtype else self.model.dtype
        self.names, self.spare = set(self.stored.names(WEIGHT)), set(self.stored.names(SPARE))
        self.links: dict[str, list[Link]] = defaultdict(list)
        for link in self.model.linked:
            self.links[link.theirs].append(link)
        used = {link.ours for link in self.model.linked}
        if unused := [name for name in self.names if name not in used and ".lora_" not in name]:
            raise WeightsError(f"the published model has no place for {unused[0]}")
        base = checkpoint.manifest.get("base")
        self.base = PublishedTiles(self.plan, base) if base and not adapter_only else None
        self.adapter_only = adapter_only
        self._merged = lru_cache(maxsize=1)(self._merge)

    def write(self, folder: Path) -> list[str]:
        if self.adapter_only:
            self._write_adapter(folder)
            return []
        stem = self.model.published.stem
        shards, files = list(self._shards()), dict[str, str]()
        for number, names in enumerate(shards, start=1):
            file = f"{stem}-{number:05}-of-{len(shards):05}" if len(shards) > 1 else stem
            tensors = {self.model.stored_name(name): self._tensor(name) for name in names}
            write_tensors(folder / f"{file}.safetensors", tensors)
            files |= dict.fromkeys(tensors, f"{file}.safetensors")
            del tensors
        if len(shards) > 1:
            total = sum(map(self._bytes, self.model.shapes))
            write_json(
                folder / f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files}
            )
        if self.plan.tuning.finetune == "lora":
            (folder / ADAPTER).mkdir()
            self._write_adapter(folder / ADAPTER)
        return self.model.save_config(folder, self.dtype)

    def _write_adapter(self, folder: Path) -> None:
        trained = set(self.stored.names(MOMENTS[0]))
        whole = {link.theirs: self._tensor(link.theirs) for link in self.model.linked if link.ours in trained}
        self.model.save_adapters(folder, self._adapters(), whole)

    def _bytes(self, name: str) -> int:
        return torch.Size(self.model.shapes[name]).numel() * self.dtype.itemsize

    def _shards(self) -> Iterator[list[str]]:
        names, size = list[str](), 0
        for name in self.model.shapes:
            if names and size + self._bytes(name) > SHARD_BYTES:
                yield names
                names, size = [], 0
            names, size = [*names, name], size + self._bytes(name)
        yield names

    def _tensor(self, name: str) -> Tensor:
        if name in self.spare:
            return self.stored.whole(SPARE, name).to(self.dtype)
        # One without links takes no part in the output. It stays zero unless the run started from published weights.
        tensor = (
            self.base.tensor(name).to(torch.float32, copy=True) if self.base else torch.zeros(self.model.shapes[name])
        )
        for link in self.links.get(name, ()):
            if link.ours in self.names or not self.base:
                link.view(tensor).copy_(link.part(self._merged(link.ours)))
            elif factors := self._factors(link.ours):
                link.view(tensor).add_(link.part(factors[1]) @ factors[0])
        return tensor.to(self.dtype)

    def _merge(self, name: str) -> Tensor:
        weight = self.stored.whole(WEIGHT, name)
        return weight.float().addmm(factors[1], factors[0]) if (factors := self._factors(name)) else weight

    def _factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """The two LoRA matrices of a weight, with the scale multiplied into the second. None if it has no adapter."""
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or f"{layer}.lora_a.weight" not in self.names:
            return None
        down, up = (self.stored.whole(WEIGHT, f"{layer}.lora_{letter}.weight").float() for letter in "ab")
        return down, up * (self.plan.tuning.lora_alpha / self.plan.tuning.lora_rank)

    def _adapters(self) -> dict[str, Tensor]:
        """The adapters under the library's names.

        A layer of theirs that is part of one of ours shares its A. One that joins two of ours has the sum of their
        ranks.
        """
        joined = {}
        for name, links in self.links.items():
            factors = [(link, found) for link in links if (found := self._factors(link.ours))]
            if factors:
                down = torch.block_diag(*(down for _, (down, _) in factors))
                joined[name.removesuffix(".weight")] = down, torch.cat([link.part(up) for link, (_, up) in factors], 1)
        # diffusers would scale the adapters of any other rank than the first wrongly.
        rank, adapters = max(len(down) for down, _ in joined.values()), {}
        for layer, (down, up) in joined.items():
            adapters[f"{layer}.lora_A.weight"] = pad(down, (0, 0, 0, rank - len(down))).to(self.dtype)
            adapters[f"{layer}.lora_B.weight"] = pad(up, (0, rank - len(down))).to(self.dtype)
        return adapters
