"""write a run's last checkpoint as safetensors for transformers or diffusers"""

from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import Parser
from recipes.checks.installed import stack_faults
from recipes.files.paths import absolute
from recipes.spec.faults import RecipeError, refusal
from recipes.stored.checkpoints import FOLDER, Checkpoint, required_checkpoint
from recipes.stored.weights import WeightsError


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser.for_run("export", __doc__)
    parser.add_argument("--output", metavar="FOLDER", help="a new or empty folder (default: RUN/exports/step-N)")
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="of the weights (default: the run's)")
    parser.add_argument("--adapter-only", action="store_true", help="of a LoRA run, write no merged model")
    parsed = parser.parse_args(arguments)
    checkpoint = exportable(parsed.run)
    is_lora, alone = checkpoint.plan.tuning.finetune == "lora", parsed.adapter_only
    if alone and not is_lora:
        raise refusal("export", "--adapter-only needs a run with --finetune lora", "drop --adapter-only")
    folder = absolute(parsed.output or f"{default_folder(checkpoint, parsed.dtype)}{'-adapter' if alone else ''}")
    if parsed.output and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise refusal("export", f"{folder} exists already", "give --output a new folder")
    if parsed.output or not folder.exists():
        print(*write(checkpoint, folder, parsed.dtype, alone), sep="", end="")
    report |= {"state": "exported", "step": checkpoint.step, "output": str(folder)}
    print(f"step {checkpoint.step} of {checkpoint.plan.model} is in {folder}")
    if is_lora and not alone:
        print(f"its adapters are merged into it, and stand alone in {folder / 'adapter'}")


def exportable(run: str) -> Checkpoint:
    checkpoint = required_checkpoint(absolute(run))
    if not checkpoint.plan.architecture.published():
        message = f"neither transformers nor diffusers has {checkpoint.plan.model}"
        raise refusal("export", message, "load the run into NeMo's model, with resume= and Recipe.build()")
    if faults := stack_faults():
        raise RecipeError(faults)
    return checkpoint


def default_folder(checkpoint: Checkpoint, dtype: str | None = None) -> Path:
    """Where an export goes: into the run folder, or beside a checkpoint that has been moved out of it."""
    parent = checkpoint.path.parent
    return (
        (parent.parent if parent.name == FOLDER else parent)
        / "exports"
        / "-".join(filter(None, [checkpoint.path.name, dtype]))
    )


def write(checkpoint: Checkpoint, folder: Path, dtype: str | None = None, adapter_only: bool = False) -> list[str]:
    """Export. Returns a line for each thing that had to be left out."""
    from recipes.backend.published.export import export

    try:
        return [f"left out {what}\n" for what in export(checkpoint, folder, dtype, adapter_only)]
    except WeightsError as error:
        raise refusal(
            "export", str(error), "export to another --output, from an earlier checkpoint, or with --adapter-only"
        ) from None
