"""write a run's last checkpoint as safetensors for transformers or diffusers"""

from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import Parser
from recipes.backend import stack
from recipes.checks.installed import stack_faults
from recipes.files.paths import absolute
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import Checkpoint, required_checkpoint
from recipes.stored.exports import Form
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
    folder = absolute(parsed.output or form.folder_for(checkpoint))
    if parsed.output and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise refusal("export", f"{folder} exists already", "give --output a new folder")
    if parsed.output or not folder.exists():
        print(*write(checkpoint, folder, form), sep="", end="")
    report |= {"state": "exported", "step": checkpoint.step, "output": str(folder)}
    print(f"step {checkpoint.step} of {checkpoint.plan.model} is in {folder}")
    if checkpoint.plan.optimizer.ema and form.ema:
        print("its trained weights are their moving average; --no-ema takes the last ones")
    if checkpoint.plan.tuning.finetune == "lora" and not form.adapter_only:
        print(f"its adapters are merged into it, and stand alone in {folder / 'adapter'}")


def exportable(run: str) -> Checkpoint:
    checkpoint = required_checkpoint(absolute(run))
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


def write(checkpoint: Checkpoint, folder: Path, form: Form) -> list[str]:
    """Export. Returns a line for each thing that had to be left out."""
    stack.patch_imports()
    from recipes.backend.published.export import export

    try:
        return [f"left out {what}\n" for what in export(checkpoint, folder, form)]
    except WeightsError as error:
        raise refusal(
            "export", str(error), "export to another --output, from an earlier checkpoint, or with --adapter-only"
        ) from None
