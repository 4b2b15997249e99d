"""The plans of benchmarks/small_cards.py."""

from PIL import Image

from tests.helpers import ROOT, recipe_of
from tests.inputs import chat, write_lines

TRACED, MOST_MISS = ROOT / "docs" / "small-cards.json", 0.05
LORA = {"finetune": "lora", "gpu": "rtx-4090", "num_gpus": 1}
NF4 = LORA | {"quantize": "nf4"}
# Llama's own tokenizer is gated. Any other gives the same shapes.
CHATS = {"seq_length": 4096, "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_tokens": "none"}
UNSWAPPED = {"swap_blocks": 0}
CASES = {
    "FLUX dev, LoRA": ("flux", "flux-dev", LORA | {"gpu_memory_gb": 24}),
    "FLUX dev, NF4 with its encoders, no swapping": (
        "flux",
        "flux-dev",
        NF4 | UNSWAPPED | {"gpu_memory_gb": 9, "quantize_encoders": True},
    ),
    "FLUX dev, NF4": ("flux", "flux-dev", NF4 | {"gpu_memory_gb": 6}),
    "Llama 3 8B, NF4": ("llm", "llama3-8b", NF4 | CHATS | {"gpu_memory_gb": 8}),
    "Llama 3 70B, NF4": ("llm", "llama3-70b", NF4 | CHATS | {"gpu": "l40s", "gpu_memory_gb": 48}),
    "Llama 3 70B, NF4, FSDP on two": (
        "llm",
        "llama3-70b",
        NF4 | CHATS | {"num_gpus": 2, "gpu_memory_gb": 24, "fsdp_double_buffer": True},
    ),
    "Llama 3 70B, all weights, on eight": (
        "llm",
        "llama3-70b",
        CHATS | {"finetune": "full", "num_gpus": 8, "lora_tokens": None},
    ),
    "Wan 14B, LoRA, 33 frames": ("diffusion", "wan-14b", LORA | {"frames": 33, "gpu_memory_gb": 16}),
    "Qwen-Image, LoRA": ("diffusion", "qwen-image", LORA | {"gpu_memory_gb": 12}),
}


def write_data(home):
    import av

    for name in ("images", "clips"):
        (home / name).mkdir()
    for number in range(4):
        picture = Image.effect_mandelbrot((1024, 1024), (-2, -1, number / 4, 1), 20).convert("RGB")
        picture.save(home / "images" / f"{number}.jpg")
        with av.open(home / "clips" / f"{number}.mp4", "w") as clip:
            stream = clip.add_stream("h264", rate=16, width=832, height=480, options={"preset": "ultrafast"})
            for frame in [av.VideoFrame.from_image(picture.resize((832, 480))) for _ in range(33)] + [None]:
                clip.mux(stream.encode(frame))
        for name in ("images", "clips"):
            (home / name / f"{number}.txt").write_text(f"fractal {number}")
    write_lines(home / "llm.jsonl", [chat(f"Count from {number}.", "one two " * 2020) for number in range(64)])


def recipe_for(name, home):
    family, model, options = CASES[name]
    data = home / ("llm.jsonl" if family == "llm" else "clips" if "frames" in options else "images")
    return recipe_of(family, model, **options, data=data, val_fraction=0.25, sample_prompt="Hello")
