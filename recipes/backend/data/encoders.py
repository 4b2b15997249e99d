"""The frozen VAE and text encoders of a diffusion model: published ones, or small seeded ones of the same classes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from torch import Tensor, nn
from transformers import CLIPTextConfig

from recipes.backend.data.tokenizers import byte_tokenizer, published_tokenizer
from recipes.backend.device import dtype_of, sent
from recipes.backend.kernels.quantized import pack
from recipes.backend.seeds import seeded
from recipes.backend.transforms.quantize import quantizable, use_packed
from recipes.backend.transforms.swap import Swapper
from recipes.files.text import DataError
from recipes.models.denoiser import DenoiserPlan, encoder_stem
from recipes.spec.seeds import seed_for
from recipes.stored.hub import Repository
from recipes.stored.weights import WeightsError

CLIP_TOKENS = 77
_in_use = WeakValueDictionary[tuple, nn.Module]()  # so that sampling shares the encoders that training holds


class Pipeline:
    """Loads the parts of a diffusers pipeline, or makes them from a seed if the plan has no --encoders."""

    def __init__(self, plan: DenoiserPlan, with_text: bool = True) -> None:
        """Without text, the text encoders are None."""
        self.source, self.dtype, self.with_text = plan.data.encoders, dtype_of(plan), with_text
        self.format, self.swaps = plan.tuning.quantize if plan.data.quantize_encoders else None, plan.memory.swap_blocks

    def model(self, subfolder: str, cls: Any, small: Callable[[], nn.Module], dtype: torch.dtype | None = None) -> Any:
        key, is_text = (self.source, subfolder, cls, dtype or self.dtype, self.format), subfolder != "vae"
        if is_text and not self.with_text:
            return None
        if self.source and (model := _in_use.get(key)):
            return model
        if self.source is None:
            # Not the run's seed: like published encoders, these are the same in every run.
            with seeded(seed_for("encoder", subfolder)):
                model = small().to(dtype or self.dtype)
        else:
            with self._loading(subfolder):
                model = self.published(subfolder, cls, small, dtype or self.dtype)
        _in_use[key] = model.requires_grad_(False).eval()
        if is_text and (self.format or self.swaps):
            self._shrink(list(next(each for each in model.modules() if isinstance(each, nn.ModuleList))))
        return model.cuda()

    def _shrink(self, blocks: list[nn.Module]) -> None:
        """Quantize and swap a text encoder's blocks, before the GPU has held them all."""
        for block in blocks if self.format else ():
            columns = {weight: weight.shape[-1] for weight in quantizable(block)}
            for weight in columns:
                weight.data = pack(weight.data.cuda(), str(self.format)).to("cpu" if self.swaps else "cuda")
            use_packed(block, str(self.format), columns)
        if self.swaps:
            Swapper(blocks)

    def published(self, subfolder: str, cls: Any, small: Callable[[], nn.Module], dtype: torch.dtype) -> nn.Module:
        folder, variant = Repository(str(self.source)).model(subfolder, encoder_stem(subfolder))
        return cls.from_pretrained(folder, dtype=dtype, use_safetensors=True, variant=variant)

    def tokenizer(self, subfolder: str) -> Any:
        with self._loading(subfolder):
            return byte_tokenizer(closed=True) if self.source is None else published_tokenizer(self.source, subfolder)

    def image_vae(self, channels: int) -> AutoencoderKL:
        def small() -> AutoencoderKL:
            return AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(8, 8, 16, 16),
                norm_num_groups=4,
                latent_channels=channels,
                scaling_factor=4.0,
                shift_factor=0.0,
            )

        return self.model("vae", AutoencoderKL, small, torch.float32)

    def video_vae(self, channels: int) -> AutoencoderKLWan:
        def small() -> AutoencoderKLWan:
            scale = {"latents_mean": [0.0] * channels, "latents_std": [0.25] * channels}
            return AutoencoderKLWan(base_dim=4, z_dim=channels, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **scale)

        return self.model("vae", AutoencoderKLWan, small, torch.float32)

    def clip(self, subfolder: str, cls: Any, size: int) -> Any:
        tokens = byte_tokenizer()
        config = CLIPTextConfig(
            vocab_size=len(tokens),
            hidden_size=size,
            projection_dim=size,
            intermediate_size=2 * size,
            num_hidden_layers=2,
            num_attention_heads=2,
            eos_token_id=tokens.eos_token_id,
        )
        return self.model(subfolder, cls, lambda: cls(config))

    def t5(self, subfolder: str, cls: Any, size: int) -> Any:
        config = cls.config_class(
            vocab_size=len(byte_tokenizer()), d_model=size, d_kv=16, d_ff=2 * size, num_layers=2, num_heads=2
        )
        return self.model(subfolder, cls, lambda: cls(config))

    @contextmanager
    def _loading(self, subfolder: str) -> Iterator[None]:
        try:
            yield
        except (OSError, WeightsError) as error:
            raise DataError(f"cannot load {subfolder} from --encoders {self.source}: {error}") from error


def tokenize(tokenizer: Any, captions: Sequence[str], length: int) -> dict[str, Tensor]:
    encoded = tokenizer(list(captions), padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    return {name: sent(encoded[name]) for name in ("input_ids", "attention_mask")}


def image_latents(vae: AutoencoderKL, pixels: Tensor) -> Tensor:
    """Encode images, scaled as the denoiser takes them.

    This is the posterior's mean, so an image always has the same latents.
    """
    return (vae.encode(pixels).latent_dist.mode() - (vae.config.shift_factor or 0.0)) * vae.config.scaling_factor
