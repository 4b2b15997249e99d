"""One side of gpu.py, under torchrun: `card.py ours|peer CASE STEPS [twins]`. It leaves measured.json.

On the emulated GPU, it also leaves step.log, which has the work of the third step.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.sides.cases import recipe_of
from recipes.api.recipe import Recipe
from recipes.backend.device import now
from recipes.backend.patches.torch import one_layout_for_cudnn_gradients
from recipes.spec.accelerators import is_emulated

# The library's repeated blocks, and the layers in them that have adapters on our side.
BLOCKS = ("TransformerBlock", "ResnetBlock2D", "DecoderLayer", "VisionBlock")
ADAPTED = {
    "llm": r".*\.(q|k|v|o|gate|up|down)_proj",
    "vlm": r".*language_model.*\.(q|k|v|o|gate|up|down)_proj",
    "flux": r".*transformer_blocks\..*(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out|net\.0\.proj|net\.2|proj_mlp"
    r"|proj_out|norm\w*\.linear)",
}
CHUNKS = 4
Outcome = tuple[Tensor, Tensor | None]  # where the backward pass starts, and the gradient there


class Clock:
    """Times steps from one's end to the next one's, so that all the work between them counts.

    The first two steps compile. After them the host may run ahead of the GPU, as it does in training.
    """

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu, self.ends, self.log = on_gpu, [], ExitStack()

    def end_step(self, *unused: object) -> None:
        self.ends.append(now())
        if self.on_gpu and len(self.ends) <= 2:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()  # the peak of training, and not of building or compiling
        if len(self.ends) == 1:
            self.first_step_at = time.time()
        self.log.close()
        if is_emulated() and len(self.ends) == 2:
            from launchers.emulator.inside.work import logged

            self.log.enter_context(logged(Path("step.log")))

    def measured(self) -> dict:
        self.ends[-1].synchronize()
        seconds = [start.elapsed_time(end) / 1000 for start, end in pairwise(self.ends[1:])]
        return {
            "first_step_at": self.first_step_at,
            "seconds": statistics.median(seconds) if seconds else None,
            "peak": torch.cuda.max_memory_allocated() if self.on_gpu else 0,
            "device": torch.cuda.get_device_name() if self.on_gpu else "CPU",
        }


def ours(recipe: Recipe, clock: Clock) -> None:
    from recipes.backend.loading import import_training

    import_training(recipe)
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.callbacks.steps import StepRecorder

    model, data, trainer, _ = recipe.build()
    trainer.callbacks += [StepRecorder(lambda step: None), LambdaCallback(on_train_batch_end=clock.end_step)]
    trainer.fit(model, data)


def peer(recipe: Recipe, clock: Clock) -> None:
    """The library's model in bf16, with fp32 for what is trained, and with the fused AdamW and clipping of ours."""
    device, is_lora = torch.device("cuda" if clock.on_gpu else "cpu"), recipe.tuning.finetune == "lora"
    one_layout_for_cudnn_gradients()  # diffusers' FLUX has two kinds of block too
    torch.set_default_dtype(torch.bfloat16 if is_lora else torch.float32)
    with device:
        model = _library_model(recipe).train()
    torch.set_default_dtype(torch.float32)
    blocks = [module for module in model.modules() if type(module).__name__.endswith(BLOCKS)]
    if recipe.memory.recompute == "full" and hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing()
    elif recipe.memory.recompute == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.kernels.compile:
        torch.compiler.config.recompile_limit = 64
        for block in blocks:
            block.compile()
    if is_lora:
        _adapt(model, recipe)
    else:
        _shard(model, blocks, device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0, fused=True)
    with device:
        loss = (_language_loss if recipe.family in ("llm", "vlm") else _denoising_loss)(model, recipe)
    for _ in range(recipe.training.max_steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=is_lora):
            output, gradient = loss()
        output.backward(gradient)
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.end_step()


def _library_model(recipe: Recipe) -> nn.Module:
    config = dict(recipe.architecture.published().config)
    if "_class_name" in config:
        import diffusers

        return getattr(diffusers, config["_class_name"]).from_config(config)
    import transformers

    if recipe.model == "hf":
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    if recipe.family == "llm":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, use_cache=False))
    config["text_config"]["rope_scaling"]["rope_type"] = "default"
    words = recipe.architecture.vocabulary
    marks = {"image_token_id": words - 1, "vision_start_token_id": words - 2}
    return transformers.Qwen2_5_VLForConditionalGeneration(transformers.Qwen2_5_VLConfig(**config, **marks))


def _adapt(model: nn.Module, recipe: Recipe) -> None:
    import peft

    projector = ["merger"] if recipe.family == "vlm" else []  # ours trains it in full
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=recipe.tuning.lora_rank, target_modules=ADAPTED[recipe.family]), model
    )
    for layer in model.modules():
        layer.cast_input_dtype_enabled = False  # or peft would make fp32 copies of the inputs, in spite of autocast
    for name, weight in model.named_parameters():
        if weight.requires_grad or any(part in name for part in projector):
            weight.requires_grad_().data = weight.data.float()


def _shard(model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = torch.distributed.device_mesh.init_device_mesh(device.type, (1,))
    for module in (*blocks, model):
        # torch 2.11 casts a block's inputs in its first pass, and not when it is recomputed.
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=module is model)
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _language_loss(model: nn.Module, recipe: Recipe) -> Callable[[], Outcome]:
    """The output layer and the loss are compiled together, and take a chunk of tokens at a time, as in torchtitan."""

    def entropy(hidden: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model.lm_head(hidden).float(), labels) / CHUNKS

    def loss() -> Outcome:
        hidden = model.model(tokens, use_cache=False, **images).last_hidden_state.flatten(0, 1)
        chunks = [each.detach().requires_grad_() for each in hidden.chunk(CHUNKS)]
        for chunk, wanted in zip(chunks, labels.flatten().chunk(CHUNKS), strict=True):
            entropy(chunk, wanted).backward()
        return hidden, torch.cat([each.grad for each in chunks])

    tokens, labels = torch.randint(256, (2, recipe.batch.micro_batch_size, recipe.data.seq_length))
    images, entropy = {}, torch.compile(entropy) if recipe.kernels.compile else entropy
    if recipe.architecture.vision:  # one square image, as in our synthetic samples
        side = int(recipe.data.max_image_tokens**0.5)
        tokens[:, 0], tokens[:, 1 : 1 + side**2] = model.config.vision_start_token_id, model.config.image_token_id
        patches = torch.randn(len(tokens) * 4 * side**2, 3 * 2 * 14**2, dtype=torch.bfloat16)
        images = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 2 * side, 2 * side]] * len(tokens))}
    return loss


def _denoising_loss(model: nn.Module, recipe: Recipe) -> Callable[[], Outcome]:
    def drawn(*shape: int) -> Tensor:
        return torch.randn(recipe.batch.micro_batch_size, *shape, dtype=torch.bfloat16)

    shapes, times = recipe.architecture.feature_shapes(recipe.data), torch.rand(recipe.batch.micro_batch_size)
    noisy, inputs = (
        drawn(*shapes["latents"]),
        {"timestep": times, "encoder_hidden_states": drawn(*shapes["prompt_embeds"])},
    )
    if recipe.family == "flux":
        noisy = drawn(recipe.data.height * recipe.data.width // 256, 64)
        inputs |= {"pooled_projections": drawn(*shapes["pooled_prompt_embeds"]), "guidance": times}
        inputs |= {"img_ids": torch.zeros(noisy.shape[1], 3), "txt_ids": torch.zeros(recipe.data.text_length, 3)}
    elif "pooled_prompt_embeds" in shapes:
        inputs["added_cond_kwargs"] = {"text_embeds": drawn(*shapes["pooled_prompt_embeds"]), "time_ids": drawn(6)}
    return lambda: (
        nn.functional.mse_loss(model(noisy, **inputs).sample.float(), torch.randn_like(noisy).float()),
        None,
    )


if __name__ == "__main__":
    side, case, steps, *twins = sys.argv[1:]
    clock = Clock(on_gpu=not twins)
    {"ours": ours, "peer": peer}[side](recipe_of(case, bool(twins), int(steps), side == "ours"), clock)
    Path("measured.json").write_text(json.dumps(clock.measured()))
    os._exit(0)
