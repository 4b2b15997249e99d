"""Finding a denoiser's latents and text embeddings in a record, under our names or maxdiffusion's."""

from collections.abc import Mapping
from math import prod
from typing import Any

from recipes.datasets.files import Flaw
from recipes.datasets.records import WIDTHS, Record, Tensor
from recipes.models.denoiser import REFERENCES

Shapes = Mapping[str, tuple[int, ...]]
LATENT_KEYS = ("latents", "pixel_values")
# maxdiffusion calls the pooled embedding text_embeds for one model and prompt_embeds for another. The axes tell.
TEXT_KEYS = ("prompt_embeds", "pooled_prompt_embeds", "text_embeds", "encoder_hidden_states")
SIZE = "original_size"  # an image's height and width, which a model may be conditioned on


def has_features(record: Record) -> bool:
    return all(_tensors(record.fields, keys) for keys in (LATENT_KEYS, TEXT_KEYS))


def features_of(record: Record, shapes: Shapes) -> dict[str, Tensor] | None:
    """The record's tensor for each of `shapes`, or None if it lacks any. Raises a Flaw for one of another shape."""
    found = {}
    for name, shape in shapes.items():
        if name == "latents":
            candidates = _tensors(record.fields, LATENT_KEYS)
        elif name == REFERENCES:
            candidates = _tensors(record.fields, (name,))
        else:
            texts = _tensors(record.fields, TEXT_KEYS)
            candidates = [each for each in texts if len(_squeezed(each.shape)) == len(shape)]
        if not candidates:
            return None
        found[name] = tensor = candidates[0]
        fits = _squeezed(tensor.shape) in (_squeezed(shape), shape, packed_shape(shape))
        if not fits or len(tensor.data) != prod(shape) * WIDTHS[tensor.dtype]:
            problem = f"with {name} of shape {list(tensor.shape)}, where this recipe takes {list(shape)}"
            fix = "give the --model, --height, --width and --text-length that they were encoded for; or --no-encoded"
            raise Flaw("record", problem, record.place, fix)
    size = record.fields.get(SIZE)
    return found | ({SIZE: size} if isinstance(size, Tensor) and len(size.data) == 2 * WIDTHS[size.dtype] else {})


def packed_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The shape of latents stored as one row for each 2 x 2 patch.

    None unless the image is square, since the number of rows would not tell its sides.
    """
    return (shape[1] * shape[2] // 4, 4 * shape[0]) if len(shape) == 3 and shape[1] == shape[2] else None


def _tensors(fields: Mapping[str, Any], keys: tuple[str, ...]) -> list[Tensor]:
    return [value for key in keys if isinstance(value := fields.get(key), Tensor)]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape without a leading batch axis of one."""
    return shape[1:] if shape[:1] == (1,) else shape
