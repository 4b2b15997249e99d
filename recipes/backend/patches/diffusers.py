"""diffusers."""

from diffusers import DiffusionPipeline
from torch import nn


def keep_rotary_tables_exact(rope: nn.Module) -> None:
    """Wan holds its rotary tables as buffers, which would be rounded to bf16 along with the weights."""
    for name, table in list(rope.named_buffers()):
        delattr(rope, name)
        setattr(rope, name, table.cuda())


def decode_in_fp32(pipeline: DiffusionPipeline) -> None:
    """The VAE stays in fp32, as in training. FLUX's pipeline would hand it latents in the denoiser's type."""
    vae = pipeline.vae
    vae.decode = lambda latents, **options: type(vae).decode(vae, latents.float(), **options)
