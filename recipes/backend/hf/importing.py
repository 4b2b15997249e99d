"""Fills a rank's shards from published weights. The files are mapped, and one tensor at a time is put together."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod

import torch
from torch import Tensor

from recipes.backend.hf.base import published_model
from recipes.backend.hf.links import Link
from recipes.backend.kernels.quantized import pack
from recipes.backend.weights.shards import Shard
from recipes.spec.faults import some
from recipes.spec.plan import Plan
from recipes.stored.configs import differences
from recipes.stored.published import source_of
from recipes.stored.weights import FLOATS, WeightsError


class PublishedShards:
    def __init__(self, plan: Plan, fingerprint: str | None = None) -> None:
        """With a `fingerprint`, they must be those very weights."""
        name, source = plan.saving.init_from, source_of(plan)
        assert source, "the rules refuse to import a model that neither library has"
        if fingerprint:
            source.require(fingerprint)
        self.source, self.model = source, published_model(plan, source.config)
        if found := differences(source.published, self.model.full_config()):
            raise WeightsError(f"--init-from {name} is not {plan.model}: {some(found)}")
        not_floats = [key for key, each in source.tensors().items() if each.entry.dtype not in FLOATS]
        if quantized := [key for key in not_floats if not source.published.is_own_class or key.endswith(".weight")]:
            raise WeightsError(f"--init-from {name} has quantized {some(quantized)}")
        self.stored = self.model.stored_tensors(source)
        present = {key: each.shape for key, each in self.stored.items()}
        # These keep their first values.
        self.seeded = [
            link for link in self.model.linked if plan.saving.init_vision and link.ours.startswith("projector.")
        ]
        shapes = {key: shape for key, shape in self.model.shapes.items() if not self.is_seeded(key)}
        wanted = {self.model.stored_name(key): shape for key, shape in shapes.items()}
        self.grown = {
            key
            for key, shape in present.items()
            if shape and wanted.get(key) == (shape[0] + source.added_tokens, *shape[1:]) != shape
        }
        present |= {key: wanted[key] for key in self.grown}
        problems = {
            "lacks": [key for key in wanted if key not in present],
            "has the unexpected": [key for key in present if key not in wanted],
            "has another shape of": [key for key, shape in present.items() if shape != wanted.get(key, shape)],
        }
        if said := [f"{problem} {some(keys)}" for problem, keys in problems.items() if keys]:
            raise WeightsError(f"--init-from {name} {'; '.join(said)}")

    def is_seeded(self, name: str) -> bool:
        return any(name in (link.ours, link.theirs) for link in self.seeded)

    def fill(self, shards: Iterable[Shard]) -> None:
        by_name: dict[str, list[Shard]] = defaultdict(list)
        links: dict[str, list[Link]] = defaultdict(list)
        for shard in shards:
            by_name[shard.name].append(shard)
        for link in self.model.linked:
            links[link.ours].append(link)
        for name, own in by_name.items():
            if ".lora_" in name or self.is_seeded(name):  # an adapter's first values change nothing
                continue
            if name not in links:
                raise WeightsError(f"the published model has nothing for {name}")
            whole = Shard.whole(name, self._joined(links[name], own[0].shape))
            for shard in own:
                shard.take(whole)

    def spare(self, only_buffers: bool = False) -> dict[str, Tensor]:
        used = {link.theirs for link in self.model.linked}
        names = self.model.buffers if only_buffers else self.model.shapes
        return {name: self.tensor(name) for name in names if name not in used}

    def _joined(self, links: list[Link], shape: tuple[int, ...]) -> Tensor:
        """One of our tensors. It is packed if it has fewer values than the published ones."""
        whole = links[0].view(self.tensor(links[0].theirs))
        if links[0].rows is not None:
            whole = torch.empty(shape[0], *whole.shape[1:], dtype=whole.dtype)
            for link in links:
                whole[link.rows] = link.view(self.tensor(link.theirs)).to(whole.dtype)
        if (format := self.model.plan.tuning.quantize) and whole.numel() > prod(shape):
            return pack(whole.cuda().to(self.model.dtype), format)
        return whole.reshape(shape)

    def tensor(self, name: str) -> Tensor:
        tensor = self.stored[name := self.model.stored_name(name)].load()
        if name in self.grown:  # a new token starts as the mean of all, so that it is never the likeliest
            return torch.cat([tensor, tensor.mean(0).expand(self.source.added_tokens, *tensor.shape[1:])])
        return tensor
