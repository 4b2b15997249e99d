"""Finds the further fields of `recipes.models.hf_vision.HuggingFaceVision`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from PIL import Image

from recipes.models.hf_text import Blocks, Kept, is_within
from recipes.models.hf_text.facts import examined, kinds, outermost, products, traced
from recipes.models.hf_text.trace import Trace, bytes_by_module, stacked_modules
from recipes.models.hf_vision import SIDES
from recipes.models.hf_vision.processing import image_mark, inputs_of, load_processor, token_side
from recipes.stored.weights import WeightsError

TRACED_TOKENS = 1024  # of an image, where its size is free


def examined_with_images(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """It has no twin, since its processor would not suit one."""
    found, processor = examined(config)["model"], load_processor(folder, TRACED_TOKENS)
    mark = image_mark(processor)

    def inputs(*sizes: tuple[int, int]) -> dict[str, Any]:
        return inputs_of(processor, mark * len(sizes), [Image.new("RGB", each) for each in sizes], False)

    side, small = token_side(processor), (SIDES[0], SIDES[0])
    counts = [] if side else [inputs((width, height))["input_ids"].numel() for height in SIDES for width in SIDES]
    model, (trace, of_two) = traced(config, [inputs((SIDES[-1], SIDES[-1]) if side else small), inputs(small, small)])
    weights, blocks = dict(model.named_parameters()), stacked_modules(model)
    seeing = {name for name in trace.touched if is_within(name, tuple(found["unused"]))}
    unused = {name for name in weights if is_within(name, tuple(found["unused"]))} - seeing
    modules = outermost(seeing, weights.keys() - seeing - unused)
    paths = [path for path in trace.blocks if is_within(path, modules)]
    if not paths or any(is_within(module, tuple(blocks)) for module in modules):
        raise WeightsError("it has no vision tower of its own, whose output takes the place of tokens")
    if any(of_two.blocks[path].passes != trace.blocks[path].passes for path in paths):
        raise WeightsError("its vision tower runs once for each image, and all ranks must run it equally often")
    # A weight by itself, such as LLaVA's line break, goes with the vision tower.
    vision = tuple(each for each in modules if each in weights or any(is_within(path, (each,)) for path in paths))
    sizes = {name: weights[name].numel() for name in seeing}
    in_vision = sum(size for name, size in sizes.items() if is_within(name, vision))
    vision_blocks = [
        _with_work(*each, trace)
        for each in kinds(model, {name: weights[name] for name in weights if name in seeing}, paths)
    ]
    found |= {
        "packs": False,
        "unused": outermost(unused, weights.keys() - unused),
        "fixed": (*found["fixed"], *outermost(seeing - trace.trained, trace.trained)),
        "vision_blocks": list(map(asdict, vision_blocks)),
        "vision_modules": vision,
        "other_vision_parameters": in_vision - sum(each.count * each.parameters for each in vision_blocks),
        "projector_modules": [each for each in modules if each not in vision],
        "projector_parameters": sum(sizes.values()) - in_vision,
        "token_side": side,
        "image_tokens": counts,
    }
    return {"model": found, "twin": None}


def _with_work(path: str, kind: Blocks, trace: Trace) -> Blocks:
    """All is taken to grow with an image's tokens, but for attention's products. These blocks are not compiled."""
    tally, tokens = trace.blocks[path], trace.tokens
    kept = (Kept(module, *[(size / tokens, 0.0)] * 2) for module, size in bytes_by_module(tally.saved).items())
    attention = tally.other_products / tokens**2 / 2
    return replace(
        kind, name=f"vision {kind.name}", attention=attention, products=tuple(products(path, trace)), kept=tuple(kept)
    )
