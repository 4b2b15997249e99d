"""What the architectures of diffusion models have in common."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, NamedTuple

from recipes.models.buckets import Size, buckets, shorter_lengths
from recipes.spec.architecture import Architecture
from recipes.spec.data import Captioned
from recipes.spec.plan import Plan
from recipes.spec.work import FP32, Work

TOWER, TEXT_TOWER = "denoiser", "text"  # the second holds the adapters of the text encoders
TEXT_ENCODER = "text_encoder"  # starts the name of each in a pipeline
TIME_FEATURES = 256
REFERENCES = "reference_latents"  # the feature that holds those of the images to edit, one after another
T5_XXL = {"blocks": 24, "block": 192_950_000}
QWEN3_4B = {"text": 4_022_000_000, "blocks": 36, "block": 100_930_000}
DECODED_TILE = 384  # pixels on a side
PLAIN_TORCH = dict.fromkeys(("tp", "pp", "cp", "sequence_parallel"), "diffusers builds it from plain torch layers")


class EncoderSizes(NamedTuple):
    """The parameters of the published encoders."""

    text: int = 0
    vae: int = 0
    blocks: int = 0  # of the largest text encoder
    block: int = 0  # each of those


@dataclass(frozen=True)
class Denoiser(Architecture):
    """A diffusion model that works on a VAE's latents, given the embeddings of a caption."""

    adaptable: ClassVar = {"attention": ("to_q", "to_k", "to_v", "to_out.0"), "mlp": ("net.0.proj", "net.2")}
    pixel_multiple: ClassVar[int] = 16  # the VAE's stride times the model's own
    encoders: ClassVar = EncoderSizes()
    frame_rate: ClassVar[int | None] = None  # a second, of the clips that it makes
    caption_tokenizer: ClassVar[str] = "tokenizer"  # the subfolder of the one that --text-length limits
    pipeline: ClassVar[str] = ""  # a pattern of diffusers' pipelines that make what it is trained to make
    # Models of the same shapes that are trained in another way, by a pattern of their names.
    relatives: ClassVar[Mapping[str, str]] = {}
    scheduler: ClassVar[Mapping[str, tuple[Any, ...]]] = {  # the values that its scheduler's config may have
        "num_train_timesteps": (1000,),
        "prediction_type": ("flow_prediction",),
    }

    adapter_loader: ClassVar[str | None] = None  # the class of diffusers that reads other trainers' adapters
    processors: ClassVar[tuple[str, ...]] = ()  # the subfolders of its pipeline that hold one
    least_references: ClassVar[int] = 0
    most_references: ClassVar[int] = 10

    def pipeline_settings(self) -> dict[str, Any]:
        """What its pipeline's model_index.json must say, if that has the key."""
        return {}

    def split_tokens(self, data: Captioned) -> list[int]:
        """The numbers of tokens that context parallel ranks must be able to share evenly."""
        return []

    def markup_tokens(self, data: Captioned) -> int:
        """About how many tokens of --text-length the pipeline's prompt template takes."""
        return 0

    def sizes(self, data: Captioned) -> Sequence[Size]:
        """The sizes that samples are cropped to."""
        size = data.height, data.width
        if not data.buckets:
            return [size]
        shapes = buckets(size, self.pixel_multiple)
        lengths = [count for count in shorter_lengths(data.frame_count) if count > 1 or not data.references]
        return [*shapes, *((*shape, count) for count in lengths for shape in shapes)]

    def shapes_at(self, data: Captioned, size: Size) -> dict[str, tuple[int, ...]]:
        return self.feature_shapes(at_size(data, size))

    def sample_bytes(self, data: Captioned) -> int:
        return FP32 * sum(map(prod, self.feature_shapes(data).values()))

    def encoding_bytes(self, data: Captioned) -> int:
        """The peak of the published VAE's tensors as it encodes one sample in fp32, on the emulated GPU."""
        return 2_600 * data.height * data.width

    def decoding_bytes(self, data: Captioned) -> int:
        """And as it decodes one."""
        return 3_080 * data.height * data.width

    @abstractmethod
    def feature_shapes(self, data: Any) -> dict[str, tuple[int, ...]]:
        """The shapes of one sample's latents and text embeddings."""

    def encoder_sizes(self) -> dict[tuple[str, str], Any]:
        """What the encoders' configs must say, by subfolder and key, for their output to fit this model."""
        return {}


def at_size(data: Any, size: Size) -> Any:
    return replace(data, **dict(zip(("height", "width", "frames"), size, strict=False)))


def image_features(data: Captioned, latents: tuple[int, ...], text_size: int) -> dict[str, tuple[int, ...]]:
    references = {REFERENCES: (data.references, *latents)} if data.references else {}
    return {"latents": latents, "prompt_embeds": (data.text_length, text_size), **references}


def text_and_image_tokens(model: Denoiser, data: Captioned) -> list[int]:
    """Those of a caption, and those of the images in each bucket."""
    return [data.text_length, *(h * w // 16**2 * (1 + data.references) for h, w, *_ in model.sizes(data))]


def text_layer(published: str) -> str:
    """Our name for a layer of a text encoder, from its name in an adapter's file."""
    return f"{TEXT_TOWER}.{re.sub(r'[.](text_model[.])?encoder[.]layers', '', published)}"


def published_text_layer(ours: str) -> str:
    _, encoder, rest = ours.split(".", 2)
    return f"{encoder}.text_model.encoder.layers.{rest}"


def encoder_stem(subfolder: str) -> str:
    """What the library of a pipeline's part calls its files of weights."""
    return "diffusion_pytorch_model" if subfolder == "vae" else "model"


def count_diffusers_attention(
    work: Work, tokens: float, h: int, sources: float, keys: int, size: int, on_data: bool = False, norms: bool = False
) -> None:
    """Count a diffusers attention layer.

    It attends to `keys` tokens, of which this rank projects `sources`, each from `size` values.
    """
    with work.inside("core_attn", inputs=tokens * h):
        work.linear(tokens, h, h)
        work.linear(2 * sources, size, h, keeps=0, on_data=on_data)
        if norms:
            work.rms_norm((tokens + sources) * h)
        work.attention(tokens, keys, h)
        work.keep(2 * (tokens + keys) * h)
        work.linear(tokens, h, h, keeps=0)


DenoiserPlan = Plan[Denoiser, Captioned]

TINY_SIZES = {"height": 64, "width": 64, "text_length": 32}


def decodes_in_tiles(plan: Plan) -> bool:
    """Where memory is short, the samples that are made during training are decoded in overlapping tiles."""
    return bool(plan.tuning.quantize or plan.memory.swap_blocks)
