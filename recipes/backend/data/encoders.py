"""The frozen VAE and text encoders of a diffusion model: published ones, or small seeded ones of the same classes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from torch import Tensor, nn
from transformers import AutoProcessor, CLIPTextConfig

from recipes.backend.data.tokenizers import byte_tokenizer, published_tokenizer
from recipes.backend.device import dtype_of, sent
from recipes.backend.kernels.quantized import pack
from recipes.backend.seeds import seeded
from recipes.backend.transforms.swap import Swapper
from recipes.files.text import DataError
from recipes.models.denoiser import DenoiserPlan, encoder_stem
from recipes.spec.seeds import seed_for
from recipes.stored.hub import Repository, json_object
from recipes.stored.weights import WeightsError

CLIP_TOKENS = 77
WAN_22_VAE = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16, "is_residual": True}
_in_use = WeakValueDictionary[tuple, nn.Module]()  # so that sampling shares the encoders that training holds


class Pipeline:
    """Loads the parts of a diffusers pipeline, or makes them from a seed if the plan has no --encoders."""

    def __init__(self, plan: DenoiserPlan, with_text: bool = True) -> None:
        """Without text, the text encoders are None."""
        self.source, self.dtype, self.with_text = plan.data.encoders, dtype_of(plan), with_text
        self.format = plan.tuning.quantize if plan.data.quantize_encoders else None
        self.swaps = plan.memory.swap_blocks and not plan.data.train_text_encoder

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
            self._shrink(list(max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=_size)))
        return model.cuda()

    def _shrink(self, blocks: list[nn.Module]) -> None:
        """Quantize and swap a text encoder's blocks, before the GPU has held them all."""
        from recipes.backend.transforms.quantize import quantizable, use_packed  # an export has no need of Megatron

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
            return (
                published_tokenizer(str(self.source), subfolder) if self.has_tokenizers else byte_tokenizer(closed=True)
            )

    def index(self) -> dict[str, Any]:
        """The pipeline's own settings."""
        file = self.source and Repository(self.source, fetches=False).file("", "model_index.json")
        return json_object(file) if file else {}

    def chat_tokenizer(self, special: Sequence[str] = ()) -> Any:
        """That of a text encoder which is a language model."""
        return self.tokenizer("tokenizer") if self.has_tokenizers else _chat_bytes(special)

    def processor(self, subfolder: str, small: Callable[[], Any]) -> Any:
        if not self.has_tokenizers:
            return small()
        repository = Repository(str(self.source))
        with self._loading(subfolder):  # a folder may hold a tokenizer alone
            return AutoProcessor.from_pretrained(
                repository.tokenizer(subfolder) if repository.is_local else repository.processor(subfolder)
            )

    @property
    def has_tokenizers(self) -> bool:
        """Whether they are published ones, and not the tiny models' tokenizer of bytes."""
        return self.source is not None

    def image_vae(self, channels: int, cls: Any = AutoencoderKL) -> Any:
        scale = {"scaling_factor": 4.0, "shift_factor": 0.0} if cls is AutoencoderKL else {}

        def small() -> AutoencoderKL:
            return cls(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(8, 8, 16, 16),
                norm_num_groups=4,
                latent_channels=channels,
                **scale,
            )

        return self.model("vae", cls, small, torch.float32)

    def video_vae(self, channels: int, cls: Any = AutoencoderKLWan) -> Any:
        def small() -> AutoencoderKLWan:
            scale: dict[str, Any] = {"latents_mean": [0.0] * channels, "latents_std": [0.25] * channels}
            scale |= WAN_22_VAE if channels == 48 else {}
            return cls(base_dim=4, z_dim=channels, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **scale)

        return self.model("vae", cls, small, torch.float32)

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


def _chat_bytes(special: Sequence[str]) -> Any:
    tokenizer = byte_tokenizer(special)
    # The user's words alone, whether they are a text or a list of parts.
    tokenizer.chat_template = "{% set said = messages[-1].content %}{{ said if said is string else said[0].text }}."
    return tokenizer


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def small_decoder(size: int, layers: int) -> dict[str, Any]:
    """The config of a tiny language model whose hidden states are a caption's embeddings."""
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 16}
    return sizes | {"hidden_size": size, "num_hidden_layers": layers, "vocab_size": 320, "initializer_range": 0.2}
