"""From a checkpoint to a folder that transformers or diffusers loads. One process does it, a shard at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from recipes.backend.hf.adapters import Factors, in_kohyas_keys, of_one_rank, summed, token_rows_of
from recipes.backend.hf.base import is_in, published_model, within
from recipes.backend.hf.importing import PublishedShards
from recipes.backend.hf.links import Link
from recipes.backend.kernels.quantized import unpack
from recipes.backend.weights.files import StoredShards, write_tensors
from recipes.backend.weights.shards import AVERAGE, MOMENTS, OWN_STATE, SPARE, WEIGHT
from recipes.files.atomic import drafted, write_json
from recipes.models.denoiser import TEXT_TOWER, published_text_layer
from recipes.stored.adapters import TOKENS
from recipes.stored.checkpoints import Checkpoint
from recipes.stored.exports import Form
from recipes.stored.weights import WeightsError

SHARD_BYTES = 5 * 10**9
ADAPTER = "adapter"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(checkpoint: Checkpoint, folder: Path, form: Form) -> list[str]:
    """Write the checkpoint's model to a folder, which appears once it is whole. Returns what had to be left out."""
    try:
        with drafted(folder) as draft:
            draft.mkdir(parents=True)
            return Exporter(checkpoint, form).write(draft)
    except OSError as error:
        raise WeightsError(f"cannot write {folder}: {error.strerror}") from None


class Exporter:
    def __init__(self, checkpoint: Checkpoint, form: Form) -> None:
        self.stored, self.plan, self.form = StoredShards(checkpoint), checkpoint.plan, form
        self.model = published_model(self.plan, checkpoint.manifest["published"])
        self.dtype = DTYPES[form.dtype] if form.dtype else self.model.dtype
        self.names = set(self.stored.names(WEIGHT))
        self.spare = {self.model.stored_name(name): name for name in self.stored.names(SPARE)}
        self.links: dict[str, list[Link]] = defaultdict(list)
        for link in self.model.linked:
            self.links[link.theirs].append(link)
        used = {link.ours for link in self.model.linked}
        if unused := [name for name in self.names if name not in used and ".lora_" not in name]:
            raise WeightsError(f"the published model has no place for {unused[0]}")
        base = checkpoint.manifest.get("base")
        self.base = (
            PublishedShards(self.plan, base) if base and (self.plan.tuning.token_ids or not form.adapter_only) else None
        )
        self.averaged = set(self.stored.names(AVERAGE) if form.ema else ())
        self._held = lru_cache(maxsize=1)(self._weight)  # the parts of a joined layer come one after another

    def write(self, folder: Path) -> list[str]:
        if self.form.adapter_only:
            self._write_adapter(folder)
            return []
        for part in self.model.published.parts:
            (folder / part).mkdir(exist_ok=True)
            self._write_weights(folder / part, part)
        if self.plan.tuning.finetune == "lora":
            (folder / ADAPTER).mkdir()
            self._write_adapter(folder / ADAPTER)
        if changes := {name: up @ down for name, (down, up) in self._text_adapters().items()}:
            self.model.save_text_encoders(folder, changes, self.dtype)
        return self.model.save_config(folder, self.dtype)

    def _write_weights(self, folder: Path, part: str) -> None:
        stem, own = self.model.published.stem, [name for name in self.model.shapes if is_in(part, name)]
        shards, files = list(self._shards(own)), dict[str, str]()
        for number, names in enumerate(shards, start=1):
            file = f"{stem}-{number:05}-of-{len(shards):05}" if len(shards) > 1 else stem
            tensors = within(part, self.model.as_stored({name: self._tensor(name) for name in names}))
            write_tensors(folder / f"{file}.safetensors", tensors)
            files |= dict.fromkeys(tensors, f"{file}.safetensors")
            del tensors
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(map(self._bytes, own))}, "weight_map": files}
            write_json(folder / f"{stem}.safetensors.index.json", index)

    def _write_adapter(self, folder: Path) -> None:
        layers, adapters = self._adapters(), dict[str, Tensor]()
        if self.form.kohya:
            for part in self.model.published.parts:
                (folder / part).mkdir(exist_ok=True)
                write_tensors(folder / part / "kohya.safetensors", in_kohyas_keys(self.model, part, layers, self.dtype))
            return
        for layer, (down, up) in of_one_rank(layers).items():
            adapters |= {f"{layer}.lora_A.weight": down.to(self.dtype), f"{layer}.lora_B.weight": up.to(self.dtype)}
        trained = {*self.stored.names(MOMENTS[0]), *self.stored.names(OWN_STATE)}
        whole = {link.theirs: self._tensor(link.theirs) for link in self.model.linked if link.ours in trained}
        for link in self.model.linked:
            if token_rows_of(link) in self.names:  # peft keeps the rows themselves, and not what was added
                whole[link.theirs.removesuffix("weight") + TOKENS] = self._tensor(link.theirs)[
                    self.plan.tuning.token_ids
                ]
        self.model.save_adapters(folder, adapters, whole)

    def _bytes(self, name: str) -> int:
        return torch.Size(self.model.shapes[name]).numel() * self.dtype.itemsize

    def _shards(self, everything: list[str]) -> Iterator[list[str]]:
        names, size = list[str](), 0
        # The tensors of a layer stay together, since the library may store them as one.
        for _, layer in groupby(everything, key=lambda name: name.rsplit(".", 2)[0]):
            more = sum(map(self._bytes, own := list(layer)))
            if names and size + more > SHARD_BYTES:
                yield names
                names, size = [], 0
            names, size = names + own, size + more
        yield names

    def _tensor(self, name: str) -> Tensor:
        if spare := self.spare.get(self.model.stored_name(name)):
            stored = self.stored.whole(SPARE, spare)
            return stored if name in self.model.buffers else stored.to(self.dtype)
        # One without links takes no part in the output. It stays zero unless the run started from published weights.
        tensor = torch.zeros(self.model.shapes[name])
        if self.base and not self.base.is_seeded(name):
            tensor.copy_(self.base.tensor(name))
        for link in self.links.get(name, ()):
            if link.ours in self.names or not self.base:
                held, target, format = link.part(self._held(link.ours)), link.view(tensor), self.plan.tuning.quantize
                is_packed = format and held.numel() < target.numel()  # the run started from random weights
                target.copy_(unpack(held, format, target.shape[-1]) if is_packed else held)
            if factors := self._factors(link):
                link.view(tensor).add_(factors.up @ factors.down)
            if (rows := token_rows_of(link)) in self.names:
                tensor[self.plan.tuning.token_ids] += self._weight(rows)
        return tensor.to(self.dtype)

    def _factors(self, link: Link) -> Factors | None:
        """The two LoRA matrices of a link, with the scale multiplied into the second. None if it has no adapter."""
        layer, _, kind = link.ours.rpartition(".")
        if kind != "weight" or f"{layer}.lora_a.weight" not in self.names:
            return None
        # Two layers of ours that are one of the library's may share the second matrix, which is then stored once.
        ups = (each.ours.replace(".weight", ".lora_b.weight") for each in (link, *self.links.get(link.theirs, ())))
        down, up = (
            self._weight(f"{layer}.lora_a.weight").float(),
            self._weight(next(filter(self.names.__contains__, ups))).float(),
        )
        tuning, first = self.plan.tuning, self.model.first_row(link)
        return Factors(down[first : first + tuning.lora_rank], link.part(up) * (tuning.lora_alpha / tuning.lora_rank))

    def _weight(self, name: str) -> Tensor:
        return self.stored.whole(AVERAGE if name in self.averaged else WEIGHT, name)

    def _adapters(self) -> dict[str, Factors]:
        """The adapters of the library's layers."""
        layers = self._text_adapters()
        for name, links in self.links.items():
            parts = []
            for link in links:
                if factors := self._factors(link):
                    down = torch.zeros(len(factors.down), self.model.shapes[name][1])
                    link.view(down).copy_(factors.down)
                    parts.append(Factors(down, factors.up))
            if len(parts) == 2 and torch.equal(parts[0].up, parts[1].up):
                parts = [Factors(parts[0].down + parts[1].down, parts[0].up)]
            if parts:
                layers[name.removesuffix(".weight")] = summed(parts)
        return layers

    def _text_adapters(self) -> dict[str, Factors]:
        """Those of an image model's text encoders, whose own weights are in no checkpoint."""
        ours = (name.removesuffix(".lora_a.weight") for name in sorted(self.names) if name.startswith(f"{TEXT_TOWER}."))
        found = {published_text_layer(name): self._factors(Link("", f"{name}.weight")) for name in ours}
        return {name: factors for name, factors in found.items() if factors}
