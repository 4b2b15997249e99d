"""LoRA's matrices between our layers, which join several of a library's, and the layers of others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad

from recipes.backend.hf.base import PublishedModel
from recipes.backend.hf.importing import PublishedShards
from recipes.backend.hf.links import Link
from recipes.backend.weights.shards import Shard
from recipes.models.denoiser import TEXT_ENCODER, text_layer
from recipes.stored.adapters import Adapter, adapters_at
from recipes.stored.weights import WeightsError

KOHYAS_ENCODERS = {"text_encoder": "lora_te1_", "text_encoder_2": "lora_te2_"}


class Factors(NamedTuple):
    """`up @ down` is added to a weight."""

    down: Tensor
    up: Tensor


def summed(parts: Iterable[Factors]) -> Factors:
    """The factors of the sum of these products. Equal rows of `down` count once, and rows of zeros not at all."""
    downs, ups = zip(*parts, strict=True)
    down, up = torch.cat(downs), torch.cat(ups, dim=1)
    columns: dict[bytes, list[int]] = defaultdict(list)
    for index, row in enumerate(down):
        if row.any():
            columns[row.numpy().tobytes()].append(index)
    groups = list(columns.values()) or [[0]]
    return Factors(down[[each[0] for each in groups]], torch.stack([up[:, each].sum(dim=1) for each in groups], dim=1))


def of_one_rank(layers: Mapping[str, Factors]) -> dict[str, Factors]:
    """Padded with zeros. Older releases of diffusers scale the adapters of any other rank than the first wrongly."""
    rank = max(len(down) for down, _ in layers.values())
    return {
        name: Factors(pad(down, (0, 0, 0, rank - len(down))), pad(up, (0, rank - len(down))))
        for name, (down, up) in layers.items()
    }


def in_kohyas_keys(
    model: PublishedModel, part: str, layers: Mapping[str, Factors], dtype: torch.dtype
) -> dict[str, Tensor]:
    stacked = {
        KOHYAS_ENCODERS[name.partition(".")[0]] + name.partition(".")[2].replace(".", "_"): factors
        for name, factors in layers.items()
        if name.startswith(TEXT_ENCODER)
    }
    for name, members in model.kohya_layers(part).items():
        heights = [model.shapes[f"{member}.weight"][0] for member in members]
        parts = [
            Factors(layers[member].down, pad(layers[member].up, (0, 0, sum(heights[:i]), sum(heights[i + 1 :]))))
            for i, member in enumerate(members)
            if member in layers
        ]
        if parts:
            stacked[name] = summed(parts)
    tensors: dict[str, Tensor] = {}
    for name, (down, up) in stacked.items():
        tensors |= {f"{name}.lora_down.weight": down.to(dtype), f"{name}.lora_up.weight": up.to(dtype)}
        tensors[f"{name}.alpha"] = torch.tensor(float(len(down)))  # for a scale of 1
    return tensors


def token_rows_of(link: Link) -> str:
    """Our name for what --lora-tokens would add to this tensor."""
    return link.ours.removesuffix("weight") + "lora_tokens.weight"


def fill_from_adapter(weights: PublishedShards, shards: Iterable[Shard]) -> None:
    """Start our adapters, and what was trained beside them, from --init-adapter. Spare ranks stay as they are."""
    sources, plan = defaultdict(list), weights.model.plan
    for part, adapter in adapters_at(str(plan.saving.init_adapter), plan.architecture).items():
        for source in _as_ours(weights, part, adapter):
            sources[source.name].append(source)
    for shard in shards:
        for source in sources[shard.name]:
            shard.take(source)


def _as_ours(weights: PublishedShards, part: str, adapter: Adapter) -> Iterator[Shard]:
    model = weights.model
    stored = {key: tensor.float() for key, tensor in load_file(adapter.file).items()}
    links, tuning = defaultdict(list), model.plan.tuning
    for link in model.linked:
        links[model.stored_name(link.theirs)].append(link)

    def links_of(name: str, shape: tuple[int, ...]) -> list[Link]:
        if not (found := links[model.stored_name(name)]) or model.shapes[found[0].theirs] != shape:
            raise WeightsError(f"{model.plan.model} has no place for {name} of {adapter.file}")
        return found

    for name, key in adapter.whole.items():
        yield Shard.whole(links_of(name, stored[key].shape)[0].ours, stored[key])
    for name, key in adapter.rows.items():
        for link in links[model.stored_name(f"{name}.weight")]:  # none for a tied output layer
            added = stored[key] - weights.tensor(link.theirs)[adapter.token_ids[name]]
            for token, row in zip(adapter.token_ids[name], added, strict=True):
                yield replace(Shard.whole(token_rows_of(link), row[None]), row=tuning.token_ids.index(token))
    parts: dict[str, dict[int, list[Factors]]] = defaultdict(lambda: defaultdict(list))  # by layer and first row
    views = {}
    for name, layer in adapter.layers.items():
        if name.startswith(TEXT_ENCODER):
            parts[text_layer(name)][0].append(Factors(stored[layer.down], stored[layer.up] * layer.scale))
            continue
        for link in links_of(f"{part}.{name}.weight".removeprefix("."), adapter.shape(name)):
            up = torch.zeros(sum(model.shapes[each][0] for each in model.joined[link.ours]), len(stored[layer.down]))
            up[slice(None) if link.rows is None else link.rows] = stored[layer.up] * layer.scale
            views[ours := link.ours.removesuffix(".weight")] = link.view
            parts[ours][model.first_row(link)].append(Factors(stored[layer.down], up))
    for ours, by_row in parts.items():
        each = {row: summed(factors) for row, factors in by_row.items()}
        for row, (down, _) in each.items():
            yield replace(Shard.whole(f"{ours}.lora_a.weight", views.get(ours, torch.clone)(down)), row=row)
        ups = [pad(up, (0, tuning.lora_rank - up.shape[1])) for _, up in each.values()]  # each has rows of its own
        yield Shard.whole(f"{ours}.lora_b.weight", torch.stack(ups).sum(0) * tuning.lora_rank / tuning.lora_alpha)
