"""A model's own processor, which makes its inputs of text and images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import AutoProcessor

from recipes.datasets.text.template import Template
from recipes.stored.weights import WeightsError


def load_processor(folder: Path, most_tokens: int | None = None) -> Any:
    """`most_tokens` limits an image, if its tokens follow its area."""
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(processor, "image_processor"):
        raise WeightsError("it has no processor of images; save that beside the model")
    if most_tokens and (side := token_side(processor)):
        size, most = processor.image_processor.size, most_tokens * side**2
        size["shortest_edge"], size["longest_edge"] = min(size["shortest_edge"], most), most
    return processor


def token_side(processor: Any) -> int | None:
    """Qwen's processors, and those that follow them, give the least and the most pixels as "edges"."""
    images = processor.image_processor
    has_area = hasattr(images, "merge_size") and all(
        images.size.get(f"{each}_edge") for each in ("shortest", "longest")
    )
    return images.patch_size * images.merge_size if has_area else None


def image_mark(processor: Any) -> str:
    """The text that stands for an image until the processor expands it."""
    source = processor.chat_template
    sources = source if isinstance(source, dict) else {"default": source or ""}
    return Template(sources, processor.tokenizer.special_tokens_map, typed=True).image_mark or str(
        processor.image_token
    )


def inputs_of(processor: Any, text: str, images: Sequence[Image.Image], is_whole: bool = True) -> dict[str, Tensor]:
    """Those of one sample. A whole text gets the start token unless it has it, as in `apply_chat_template`."""
    adds_start = is_whole and not text.startswith(processor.tokenizer.bos_token or "\0")
    made = processor(text=[text], images=[list(images)], add_special_tokens=adds_start, return_tensors="pt")
    return {name: value for name, value in made.items() if isinstance(value, Tensor) and name != "attention_mask"}
