"""diffusers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any
from unittest import mock

import torch
from diffusers import DiffusionPipeline
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn


def keep_rotary_tables_exact(rope: nn.Module) -> None:
    """Wan holds its rotary tables as buffers, which would be rounded to bf16 along with the weights."""
    for name, table in list(rope.named_buffers()):
        delattr(rope, name)
        setattr(rope, name, table.cuda())


def decode_in_fp32(pipeline: DiffusionPipeline) -> None:
    """The VAE stays in fp32, as in training. FLUX's pipeline would hand it latents in the denoiser's type."""
    vae = pipeline.vae
    vae.decode = lambda latents, **options: type(vae).decode(vae, latents.float(), **options)
    vae.encode = lambda pixels, **options: type(vae).encode(vae, pixels.float(), **options)


def run_on(pipeline: DiffusionPipeline, device: torch.device) -> None:
    """A pipeline takes the device of its first model, which may be a network without weights."""
    kind: Any = type(pipeline)
    pipeline.__class__ = type(kind.__name__, (kind,), {"_execution_device": device})


@contextmanager
def decoding_in_tiles(vae: Any, side: int) -> Iterator[None]:
    """Each kind of VAE has its own names for the size of its tiles, and tiles its encoding too once they are on."""
    if hasattr(vae, "tile_sample_min_size"):
        sizes: dict[str, Any] = {"tile_sample_min_size": side, "tile_latent_min_size": side // 8}
    else:
        sizes = {f"tile_sample_min_{axis}": side for axis in ("height", "width")}
        sizes |= {f"tile_sample_stride_{axis}": side * 3 // 4 for axis in ("height", "width")}
    with mock.patch.multiple(vae, use_tiling=True, **sizes):
        yield


def context_parallel_plan(model: nn.Module) -> dict[str, Any]:
    """Where a transformer's sequence is split and gathered. diffusers keeps that under a private name."""
    return model._cp_plan


def change_attention_inputs(attention: nn.Module, change: Callable[..., tuple]) -> None:
    """Pass an attention's keys, values and mask through `change`.

    Its processor has no hook there. But it hands its kernel a backend, which `change` takes the place of.
    """
    attention.processor = copy(attention.processor)
    attention.processor._attention_backend = change
    vars(sys.modules[type(attention.processor).__module__])["dispatch_attention_fn"] = _dispatch


def _dispatch(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, backend: Any = None, **rest: Any
) -> Tensor:
    if callable(backend):
        (key, value, attn_mask), backend = backend(key, value, attn_mask), None
    return dispatch_attention_fn(query, key, value, attn_mask=attn_mask, backend=backend, **rest)


def pipeline_latents(pipeline: DiffusionPipeline, pixels: Tensor) -> Tensor:
    """An image's latents, scaled as the pipeline's transformer takes them. Its method for that is private."""
    return pipeline._encode_vae_image(pixels, generator=None)
