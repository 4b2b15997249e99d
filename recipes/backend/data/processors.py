"""transformers' image processors, with the settings that training uses and an export carries."""

from functools import cache

from transformers import Llama4ImageProcessor, LlavaImageProcessor, Qwen2VLImageProcessor

from recipes.models.qwen25vl import TOKEN_SIDE


@cache
def neva_processor(side: int) -> LlavaImageProcessor:
    """It pads to a square, as LLaVA 1.5 does, so that nothing is cropped away."""
    return LlavaImageProcessor(do_pad=True, size={"shortest_edge": side}, crop_size=side)


@cache
def llama4_processor(side: int, most_tiles: int) -> Llama4ImageProcessor:
    return Llama4ImageProcessor(size={"height": side, "width": side}, max_patches=most_tiles)


@cache
def qwen_processor(most_tokens: int) -> Qwen2VLImageProcessor:
    return Qwen2VLImageProcessor(min_pixels=TOKEN_SIDE**2, max_pixels=most_tokens * TOKEN_SIDE**2)
