"""write a run's last or best checkpoint as safetensors for transformers or diffusers"""

import sys
from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import Parser
from perf_scripts.results.exports import export_folder, stamp
from recipes.backend import stack
from recipes.checks.installed import stack_faults
from recipes.files.paths import absolute
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan
from recipes.stored.adapters import CONFIG
from recipes.stored.checkpoints import Checkpoint, best_checkpoint, required_checkpoint
from recipes.stored.exports import Form
from recipes.stored.hub import json_object
from recipes.stored.weights import WeightsError


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser.for_run("export", __doc__)
    parser.add_argument("--output", metavar="FOLDER", help="a new or empty folder (default: RUN/exports/step-N)")
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="of the weights (default: the run's)")
    parser.add_argument("--adapter-only", action="store_true", help="of a LoRA run, write no merged model")
    parser.add_argument(
        "--kohya", action="store_true", help="write only the adapter, with the keys of kohya and ComfyUI"
    )
    parser.add_argument("--no-ema", action="store_true", help="take the last weights, and not their moving average")
    parsed = parser.parse_args(arguments)
    checkpoint = exportable(parsed.run)
    form = Form(parsed.dtype, parsed.adapter_only or parsed.kohya, parsed.kohya, ema=not parsed.no_ema)
    _check(checkpoint.plan, form)
    folder = absolute(parsed.output or export_folder(checkpoint, form))
    if parsed.output and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise refusal("export", f"{folder} exists already", "give --output a new folder")
    if parsed.output or not folder.exists():
        print(*write(checkpoint, folder, form, is_kept=not parsed.output), sep="", end="")
    report |= {"state": "exported", "step": checkpoint.step, "output": str(folder)}
    print(f"step {checkpoint.step} of {checkpoint.plan.model} is in {folder}")
    if checkpoint.plan.optimizer.ema and form.ema:
        print("its trained weights are their moving average; --no-ema takes the last ones")
    if checkpoint.plan.tuning.finetune == "lora" and not form.adapter_only:
        print(f"its adapters are merged into it, and stand alone in {folder / 'adapter'}")
    if parts := _beyond_vllm(folder if form.adapter_only else folder / "adapter"):
        merged = "export again without --adapter-only, and serve that" if form.adapter_only else f"serve {folder}"
        print(f"vLLM would refuse or ignore the adapter's {' and '.join(parts)}; {merged}")


def _beyond_vllm(adapter: Path) -> list[str]:
    """The parts of an adapter of peft's that are no LoRA matrices of the language model."""
    config = json_object(adapter / CONFIG) if (adapter / CONFIG).is_file() else {}
    found = {
        "projector": config.get("modules_to_save"),
        "trained tokens": config.get("trainable_token_indices"),
        "vision layers": any("visual." in name or "vision_" in name for name in config.get("target_modules", ())),
    }
    return [part for part, is_there in found.items() if is_there]


def exportable(run: str) -> Checkpoint:
    """The checkpoint that was named; of a run, the best one under --keep-best, and else the last."""
    checkpoint = last = required_checkpoint(absolute(run))
    if last.plan.saving.keep_best and last.path != absolute(run) and (best := best_checkpoint(absolute(run))):
        checkpoint, other = best, f"; for the last step, name {last.path}" if best != last else ""
        loss = best.manifest["val_loss"]
        print(f"taking step {best.step}, whose validation loss of {loss:.4f} is the best{other}", file=sys.stderr)
        if last.earlier_best and not last.earlier_best.is_complete:
            print(f"the best step of the run before it was in {last.earlier_best.path}, which is gone", file=sys.stderr)
    if not checkpoint.plan.architecture.published():
        message = f"neither transformers nor diffusers has {checkpoint.plan.model}"
        raise refusal("export", message, "load the run into NeMo's model, with resume= and Recipe.build()")
    if faults := stack_faults():
        raise RecipeError(faults)
    return checkpoint


def _check(plan: Plan, form: Form) -> None:
    alone = "--kohya" if form.kohya else "--adapter-only"
    if form.adapter_only and plan.tuning.finetune != "lora":
        raise refusal("export", f"{alone} needs a run with --finetune lora", f"drop {alone}")
    if form.kohya and not isinstance(plan.data, Captioned):
        raise refusal("export", "kohya's keys are those of diffusion models", "give --adapter-only in its place")
    if not form.ema and not plan.optimizer.ema:
        raise refusal("export", "--no-ema has no effect on a run without --ema", "drop --no-ema")


def write(checkpoint: Checkpoint, folder: Path, form: Form, is_kept: bool = True) -> list[str]:
    """Export. One that `is_kept` can be used again. Returns a line for each thing that had to be left out."""
    stack.patch_imports()
    from recipes.backend.hf.export import export

    try:
        left_out = export(checkpoint, folder, form)
    except WeightsError as error:
        raise refusal(
            "export",
            str(error),
            "make that available; or export to another --output, from an earlier checkpoint, or with --adapter-only",
        ) from None
    if is_kept:
        stamp(folder, checkpoint)
    return [f"left out {what}\n" for what in left_out]
