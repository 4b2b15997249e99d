"""Which preset a recipe starts from, where none was named and published weights were."""

import contextlib
from collections.abc import Iterator, Mapping
from math import log
from typing import Any

from recipes.files.memo import remembered
from recipes.models.denoiser import Denoiser
from recipes.resolving.dimensions import changes
from recipes.spec.family import Family, Preset
from recipes.spec.features.parallelism import REPLICA_AXES
from recipes.stored.configs import completed, differences, kind_of
from recipes.stored.pipelines import index_of, other_pipeline
from recipes.stored.published import source_for
from recipes.stored.weights import WeightsError

MOST_TWINS = 10  # a model of more times a twin's size does not take the twin's defaults


def preset_for(family: Family, given: Mapping[str, Any]) -> tuple[Preset, dict[str, Any]] | None:
    """The preset nearest to the model of --init-from, and the `arch` that turns it into that model, as detected.

    A model that no preset can follow gets the family's open one. None if it has none; the rules then say why.
    """
    if not (name := given.get("init_from")):
        return None
    if known := [preset for preset in family.presets if preset.published == name and not given.get("init_vision")]:
        return known[0], {}

    is_split = any(given.get(axis, 1) > 1 for axis in (*REPLICA_AXES, "ep"))
    kernels = given.get("kernels") or ("te" if given.get("precision") == "fp8" else "torch")
    needs_megatron = is_split or kernels == "te"
    presets = [each for each in family.presets if needs_megatron or not each.architecture.prefers_own_class]

    def read() -> tuple[str, tuple[str, ...]] | None:
        found = (each for each in _candidates(family, name, given.get("init_vision")) if each[1] in presets)
        nearest = min(found, key=lambda each: each[0], default=None)
        if nearest:
            return nearest[1].name, nearest[2]
        with contextlib.suppress(WeightsError):
            for preset in family.open_presets[:1]:
                if (source := source_for(preset.architecture, name, None)) and kind_of(source.config):
                    return preset.name, ()
        return None

    found = remembered(("preset", family.name, name, given.get("init_vision"), needs_megatron), read)
    return found and (family.preset(found[0]), {"arch": found[1]} if found[1] else {})


def _candidates(
    family: Family, name: str, vision: str | None
) -> Iterator[tuple[tuple[float, ...], Preset, tuple[str, ...]]]:
    for preset in family.presets:
        if not (source := source_for(preset.architecture, name, vision)):
            continue
        # A config can hold anything. One whose sizes cannot be read is refused by the rule, key by key.
        with contextlib.suppress(WeightsError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            config, published = completed(source.config), source.published
            kinds = {kind_of(published.config), kind_of(published.config.get("text_config", {}))} - {None}
            if kind_of(config) not in kinds:
                continue
            before = preset.architecture
            after = before.following(index_of(name, fetches=True) | config if isinstance(before, Denoiser) else config)
            if family.open_presets and (
                any(after.flaws()) or differences(after.published() or published, source.config)
            ):
                continue
            ratio, arch = after.parameters / before.parameters, changes(before, after)
            if not preset.is_twin or ratio <= MOST_TWINS:
                # One vocabulary is most likely one tokenizer, whose chat markup the preset has.
                other_words = any(each.startswith("vocabulary=") for each in arch)
                # Some models have the same shapes, and only their pipelines or names tell them apart.
                is_other = isinstance(after, Denoiser) and bool(
                    other_pipeline(after, name) or differences(after.published() or published, source.config)
                )
                is_plain = "references" not in preset.defaults and not any(published.parts)
                yield (is_other, not is_plain, bool(arch), other_words, abs(log(ratio)), len(arch)), preset, arch
