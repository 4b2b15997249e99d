"""Fills a rank's tiles from published weights. The files are mapped, and one tensor at a time is put together."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from safetensors import safe_open
from torch import Tensor

from recipes.backend.published.base import published_model, published_of
from recipes.backend.published.links import Link
from recipes.backend.weights.tiles import Tile
from recipes.spec.faults import some
from recipes.spec.plan import Plan
from recipes.stored.configs import differences
from recipes.stored.hub import Repository
from recipes.stored.published import Source
from recipes.stored.weights import WeightsError

FLOATS = ("F32", "BF16", "F16", "F64")


class PublishedTiles:
    def __init__(self, plan: Plan, fingerprint: str | None = None) -> None:
        """With a `fingerprint`, they must be those very weights."""
        published, name = published_of(plan), str(plan.saving.init_from)
        source = Source(Repository(name), published)
        if fingerprint:
            source.require(fingerprint)
        self.fingerprint = fingerprint or source.fingerprint()
        self.config, self.model = source.config, published_model(plan, source.config)
        if found := differences(published, self.model.full_config()):
            raise WeightsError(f"--init-from {name} is not {plan.model}: {some(found)}")
        stored = {self.model.stored_name(key): (key, *place) for key, place in source.tensors().items()}
        wanted = {self.model.stored_name(key): shape for key, shape in self.model.shapes.items()}
        present = {key: details for key, (_, _, details) in stored.items() if key in wanted}
        problems = {
            "lacks": [key for key in wanted if key not in stored],
            "has the unexpected": [key for key in stored if key not in wanted],
            "has another shape of": [key for key, found in present.items() if found.shape != wanted[key]],
            "has quantized": [key for key, found in present.items() if found.dtype not in FLOATS],
        }
        if said := [f"{problem} {some(keys)}" for problem, keys in problems.items() if keys]:
            raise WeightsError(f"--init-from {name} {'; '.join(said)}")
        self.stored = stored

    def fill(self, tiles: Iterable[Tile]) -> None:
        by_name: dict[str, list[Tile]] = defaultdict(list)
        links: dict[str, list[Link]] = defaultdict(list)
        for tile in tiles:
            by_name[tile.name].append(tile)
        for link in self.model.linked:
            links[link.ours].append(link)
        for name, own in by_name.items():
            if ".lora_" in name:  # adapters keep their first values, with which they change nothing
                continue
            if name not in links:
                raise WeightsError(f"the published model has nothing for {name}")
            whole = Tile.whole(name, self._joined(links[name], own[0].shape))
            for tile in own:
                height, width = tile.values.shape
                tile.values.copy_(whole.values[tile.row : tile.row + height, tile.column : tile.column + width])

    def spare(self) -> dict[str, Tensor]:
        used = {link.theirs for link in self.model.linked}
        return {name: self.tensor(name) for name in self.model.shapes if name not in used}

    def _joined(self, links: list[Link], shape: tuple[int, ...]) -> Tensor:
        if links[0].rows is None:
            return links[0].view(self.tensor(links[0].theirs)).reshape(shape)
        joined = torch.empty(shape)
        for link in links:
            joined[link.rows] = link.view(self.tensor(link.theirs)).float()
        return joined

    def tensor(self, name: str) -> Tensor:
        """Read a published tensor. The file is opened anew, so that its pages leave this process with the tensor."""
        key, file, _ = self.stored[self.model.stored_name(name)]
        return safe_open(file, "pt").get_tensor(key)
