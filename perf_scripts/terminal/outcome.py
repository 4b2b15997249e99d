"""What the terminal shows of a run that has ended."""

import contextlib
from pathlib import Path
from shlex import quote
from typing import Any

from launchers.network import TCP, TCP_ADVICE
from launchers.run_folder import RunFolder
from launchers.slurm.job import WAITING
from perf_scripts.terminal.display import rows_as_text, sharding_of
from perf_scripts.terminal.excerpt import excerpt
from recipes.spec.devices import size
from recipes.spec.faults import plural, some
from recipes.spec.features.recording import past_warm_up
from recipes.stored.checkpoints import Checkpoint
from recipes.stored.samples import samples_in


def _measured(result: dict[str, Any], steps: list[dict[str, Any]]) -> list[tuple[str, str]]:
    import statistics  # only here, to keep a dry run quick

    rows = [("loss", f"{steps[0]['loss']:.4f} at first, {steps[-1]['loss']:.4f} at last")]
    if validated := result.get("validation"):
        best = min(validated, key=lambda each: each["loss"])
        course = f"{validated[0]['loss']:.4f} at step {validated[0]['step']}, {validated[-1]['loss']:.4f} at last"
        rows.append(("validation", f"{course}; lowest at step {best['step']}, {best['loss']:.4f}"))
    if live := result["effective"]:
        seconds = statistics.median(step["seconds"] for step in past_warm_up(steps) or steps)
        device = "CPU" if live["device"] == "cpu" else live["device"]
        rows.append(("step time", f"{seconds:.3f} s, median, on {device}"))
        if waits := [rank["data_wait"] for rank in live.get("by_rank", []) if rank["data_wait"] is not None]:
            rows.append(("data wait", f"{max(waits):.1%} of step time, on the rank that waited most"))
        if measured := live.get("peak_bytes"):
            rows.append(("peak memory", f"{size(measured)}, measured on {device}, of the fullest rank"))
    return rows


def _in_effect(live: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("in effect", sharding_of(live))]
    if network := live.get("network"):
        rows.append(("network", f"NCCL fell back on TCP; {TCP_ADVICE}" if network == TCP else network))
    if compiled := live.get("compiled_fraction"):
        rows.append(("compiled", f"{compiled:.0%} of the blocks' weights"))
    if live["fsdp_double_buffer"]:
        blocks = f"{some(live['pooled_blocks'], most=4)} ({live['pooled_fraction']:.0%} of the blocks' weights)"
        rows.append(("double buffers", f"{size(live['pool_bytes'])} ({live['allocator']}), for {blocks}"))
    return rows


def _saved(result: dict[str, Any], folder: RunFolder, has_trained: bool) -> list[tuple[str, str]]:
    """Where the weights are and how to go on from them; or that there are none."""
    recipe, last, best = folder.recipe(), result.get("checkpoint"), result.get("best_checkpoint")
    saving, has_ended = recipe.saving, result["state"] not in (*WAITING.values(), "unfinished", "written")
    if not last:
        if not (has_ended and has_trained):
            return []
        if saving.save and saving.resume:
            return [("checkpoint", "nothing new was saved"), ("to resume", folder.resume_command())]
        return [("checkpoint", "nothing was saved" + ("" if saving.save else ", since the plan has no --save"))]
    rows = [("checkpoint", last)]
    if saving.keep_best and best:
        rows.append(("best", f"{best}; export and sample take this one"))
    if has_ended and Checkpoint(Path(last)).number < recipe.training.max_steps:
        rows.append(("to resume", folder.resume_command()))
    elif has_ended and recipe.architecture.published():
        rows.append(("to export", f"megarecipes export {quote(str(folder.path))}"))
    return rows


def outcome(result: dict[str, Any], folder: RunFolder) -> str:
    steps = [step for step in folder.steps() if "loss" in step and "seconds" in step]
    title, rows, tail = f"{result['state']} after {plural(len(steps), 'step')}", [], ""
    if result.get("reason"):
        rows.append(("reason", result["reason"]))
    if folder.is_emulated:
        title += " on an emulated GPU, which measures no loss or time"
    elif steps:
        rows += _measured(result, steps)
    if steps and result["effective"]:
        rows += _in_effect(result["effective"])
    if slow := folder.slow_ranks():
        rows.append(("slow", slow[0] + (f"; logs/ names {len(slow) - 1} more" if slow[1:] else "")))
    if profiles := sorted(path.name for path in Path(result["run_dir"], "profiles").glob("*")):
        rows.append(("profiles/", some(profiles, most=4)))
    if sampled := [str(step) for step in samples_in(folder.path)]:
        which = f"step {sampled[0]}" if len(sampled) == 1 else f"{len(sampled)} steps, {sampled[0]} to {sampled[-1]}"
        rows.append(("samples/", f"has samples from {which}; an HTML report shows them"))
    rows += _saved(result, folder, has_trained=bool(steps))
    if error := result["error"]:
        rows += [("cause" if error["rank"] is None else f"rank {error['rank']}", error["message"])]
        rows += [("log", error["log"])]
        with contextlib.suppress(OSError):
            lines = excerpt(Path(error["log"]).read_text(errors="replace"), error["message"])
            tail = "\n\nfrom that log:\n" + "\n".join(f"  | {line[:300]}" for line in lines)
    return f"{title}\n{rows_as_text([*rows, ('run folder', result['run_dir'])])}{tail}"
