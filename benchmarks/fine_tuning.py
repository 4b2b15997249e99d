"""LoRA against peft, from the same adapter and on the same batches: SmolLM2 135M on packed chats, and FLUX's twin.

Both sides take each step in turn, in one process, with one thread.
An argument runs only the cases that have it in their name.
"""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from recipes import flux, llm
from tests.inputs import chat, write_lines
from tests.ranks import on_ranks
from tests.training.published import seeded_model

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, RANK, LR, MOST_APART = 30, 16, 1e-4, 0.01
SHARED = {"finetune": "lora", "gpu": "cpu", "num_gpus": 1, "precision": "fp32", "global_batch_size": 1, "lr": LR}
SHARED |= {"lr_schedule": "constant", "warmup_steps": 0, "weight_decay": 0}
ADAPTED = {
    "llm": r".*_proj",
    "flux": r".*blocks\..*(to_[qkv]|to_out\.0|_proj|to_add_out|net\.0\.proj|net\.2|proj_\w+|linear)",
}


def with_adapter(network: Any, family: str, folder: Path) -> Any:
    import peft

    adapted = peft.get_peft_model(network, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=ADAPTED[family]))
    adapted.save_pretrained(folder)
    return adapted.train()


def language(folder: Path, quantize: str | None = None) -> tuple[Any, Any, Callable]:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    draw = random.Random(0)
    pairs = [(draw.randrange(100), draw.randrange(100)) for _ in range(400)]
    chats = [
        chat(f"Which ferry leaves pier {a} at {b}?", f"The keeper says that it is ferry {a + b}.") for a, b in pairs
    ]
    data = {"data": write_lines(folder / "chats.jsonl", chats), "pack": True, "seq_length": 256}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    stored = {"quantization_config": nf4, "device_map": "cpu"} if quantize else {}
    peer = with_adapter(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32, **stored), "llm", folder)

    def loss(batch: dict, model: Any) -> Any:
        logits = peer(batch["tokens"], position_ids=model.positions, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits[0], batch["labels"][0], reduction="none")
        return (losses * batch["loss_mask"][0]).sum() / batch["loss_mask"].sum()

    return llm.finetune_recipe(init_from=BASE, init_adapter=folder, quantize=quantize, **data, **SHARED), peer, loss


def denoiser(pixels: int, folder: Path) -> tuple[Any, Any, Callable]:
    import torch
    from diffusers import FluxPipeline

    (network := seeded_model("flux", "tiny")).save_pretrained(folder / "model")
    peer, size = with_adapter(network, "flux", folder), {"height": pixels, "width": pixels, "text_length": 64}

    def loss(batch: dict, model: Any) -> Any:
        clean, noise = (FluxPipeline._pack_latents(batch[name], *batch[name].shape) for name in ("latents", "noise"))
        side = pixels // 16
        places = FluxPipeline._prepare_latent_image_ids(1, side, side, "cpu", torch.float32), torch.zeros(64, 3)
        text, sigma = (batch["prompt_embeds"], batch["pooled_prompt_embeds"]), batch["sigma"].flatten()
        predicted = peer(torch.lerp(clean, noise, sigma), *text, sigma, *places, torch.tensor([3.5])).sample
        return torch.nn.functional.mse_loss(predicted, noise - clean)

    return flux.finetune_recipe("tiny", init_from=folder / "model", init_adapter=folder, **size, **SHARED), peer, loss


def both_sides(make: Callable, folder: Path) -> list[dict[str, float]]:
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.callbacks.steps import StepRecorder

    recipe, peer, loss = make(folder)
    assert recipe.tuning.lora_rank == RANK
    model, data, trainer, _ = recipe.replace(max_steps=STEPS, save=False).build(folder)
    trained = [weight for weight in peer.parameters() if weight.requires_grad]
    adam, steps, ours = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True), [], []
    model.forward_step = lambda batch, own=model.forward_step: (steps[-1].update(batch=batch), own(batch))[1]

    def take_turn(*unused: Any) -> None:
        step, start = steps[-1], time.process_time()
        (value := loss(step.pop("batch"), model)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        adam.zero_grad()
        step |= {"seconds": start - step["start"], "their_seconds": time.process_time() - start, "theirs": value.item()}

    start = LambdaCallback(on_train_batch_start=lambda *_: steps.append({"start": time.process_time()}))
    trainer.callbacks = [
        start,
        StepRecorder(ours.append),
        *trainer.callbacks,
        LambdaCallback(on_train_batch_end=take_turn),
    ]
    trainer.fit(model, data)
    return [step | {"loss": own["loss"]} for step, own in zip(steps, ours, strict=True)]


def main(wanted: str = "") -> int:
    columns = (
        "model",
        "first loss",
        "last",
        "peft's",
        "most apart",
        "seconds a step (CPU)",
        "peft's",
        "ratio",
        "quartiles",
    )
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    missed = False
    twins = {f"FLUX's twin at {pixels} px": partial(denoiser, pixels) for pixels in (256, 512)}
    cases = {"SmolLM2 135M": language, "SmolLM2 135M in NF4": partial(language, quantize="nf4")} | twins
    for name, make in ((name, make) for name, make in cases.items() if wanted in name):
        with tempfile.TemporaryDirectory() as folder:
            (steps,) = on_ranks(1, both_sides, make, Path(folder), seconds=3600)
        apart = max(abs(step["loss"] / step["theirs"] - 1) for step in steps)
        ours, theirs = (statistics.median(step[key] for step in steps[2:]) for key in ("seconds", "their_seconds"))
        low, ratio, high = statistics.quantiles(step["seconds"] / step["their_seconds"] for step in steps[2:])
        losses = f"{steps[0]['loss']:.4f} | {steps[-1]['loss']:.4f} | {steps[-1]['theirs']:.4f} | {apart:.2%}"
        print(f"| {name} | {losses} | {ours:.3f} | {theirs:.3f} | {ratio:.2f} | {low:.2f} to {high:.2f} |", flush=True)
        missed |= apart > MOST_APART or ratio > 1
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
