"""What the terminal shows."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from launchers.network import TCP, TCP_ADVICE
from launchers.run_folder import RunFolder
from perf_scripts.planning.verdict import Verdict
from perf_scripts.terminal.excerpt import excerpt
from recipes.api.factories import make_recipe
from recipes.api.recipe import Recipe
from recipes.datasets.summary import summary_of
from recipes.estimate import checkpoint_bytes
from recipes.estimate.devices import GB, size
from recipes.estimate.state import pooled_fraction
from recipes.resolving.dimensions import changes
from recipes.resolving.rehearsal import not_exercised
from recipes.spec.accelerators import is_emulated
from recipes.spec.family import Family, find_family
from recipes.spec.faults import plural, some, table
from recipes.spec.options import as_typed, options_of
from recipes.spec.parts import Parallelism
from recipes.spec.recording import past_warm_up
from recipes.stored.samples import samples_in

BAR = 40


def _rows(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"  {label:<15}{text}" for label, text in rows)


def _sharding(flags: dict[str, Any]) -> str:
    base = "FSDP" if flags["fsdp"] else "DDP, distributed optimizer" if flags["distributed_optimizer"] else "DDP"
    extras = {"fsdp_double_buffer": "double buffering", "nccl_ub": "NCCL user buffers"}
    return ", ".join([base, *(text for name, text in extras.items() if flags[name])])


def headline(verdict: Verdict) -> str:
    recipe, asked = verdict.recipe, verdict.rehearsed or verdict.recipe
    text = f"{recipe.family} {recipe.model} on {recipe.hardware}"
    if verdict.rehearsed:
        text += f", rehearsing {asked.model} on {asked.hardware}"
    return f"{text} (no --model was given, and {verdict.chosen_because})" if verdict.chosen_because else text


def _memory(recipe: Recipe) -> list[tuple[str, str]]:
    """The estimate as bars, on a scale that ends at the device's memory."""
    estimate, memory_gb = recipe.estimate(), recipe.hardware.gpu_memory_gb
    scale = memory_gb * GB if memory_gb else estimate.peak_bytes

    def bar(name: str, count: int) -> tuple[str, str]:
        drawn = ("#" * min(round(BAR * count / scale), BAR)).ljust(BAR, ".") + (">" if count > scale else "|")
        return "", f"{name.replace('_', ' '):<14}{size(count):>10}  {drawn}"

    device = f"{recipe.hardware.gpu}, of {memory_gb:g} GB" if memory_gb else "rank"
    rows = [("memory", f"estimated, on the fullest {device}")]
    rows += [bar(name, count) for name, count in {**vars(estimate.bytes), "peak": estimate.peak_bytes}.items() if count]
    if estimate.bytes.double_buffer:
        pool, share = size(estimate.bytes.double_buffer), f"{pooled_fraction(recipe):.0%} of the blocks' weights"
        rows.append(("double buffers", f"hold {pool} throughout, and pool {share}"))
    return rows


def _samples(recipe: Recipe) -> list[tuple[str, str]]:
    found = summary_of(recipe.data)
    if found.samples is None:
        return []
    counts = [plural(found.samples, "sample") + ("" if found.is_whole else ", not all of which were read")]
    counts += [] if found.epochs is None else [f"{found.epochs:{',.1f' if found.epochs >= 1 else '.2g'}} epochs"]
    counts += [f"{found.left_out:,} left out"]
    counts += [f"{found.validation_samples:,} held out"] if found.validation_samples else []
    counts += [] if found.truncated is None else [f"{found.truncated:,} with text cut"]
    counts += [] if found.padding_fraction is None else [f"{found.padding_fraction:.1%} padding"]
    return [("", "; ".join(counts)), ("", "; ".join(found.shapes))]


def _learning(recipe: Recipe) -> str:
    tuning, text = recipe.tuning, f"at a rate of {recipe.optimizer.lr:g}"
    if tuning.finetune != "lora":
        return text
    factor, reason = recipe.architecture.exported_rank(tuning.lora_targets)
    exported = f"; exported as rank {factor * tuning.lora_rank}, since {reason}" if factor > 1 else ""
    separate = ", with joined layers adapted separately" if tuning.lora_separate else ""
    return f"{text}; LoRA of rank {tuning.lora_rank}, alpha {tuning.lora_alpha:g}{separate}{exported}"


def _weights(recipe: Recipe) -> str:
    saving = recipe.saving
    start = f"from {source}" if (source := saving.resume or saving.init_from) else "seeded"
    if not saving.save:
        return f"{start}; not saved, without --save"
    times = [f"every {n:g} {unit}" for n, unit in ((saving.save_every, "steps"), (saving.save_minutes, "minutes")) if n]
    return f"{start}; saved {' and '.join([*times, 'at the end'])}, {size(checkpoint_bytes(recipe))} each time"


def plan(verdict: Verdict) -> str:
    recipe = verdict.recipe
    estimate, batch = recipe.estimate(), recipe.batch
    sizes = {option.name: getattr(recipe.parallelism, option.name) for option in options_of(Parallelism)}
    layout = [f"dp {recipe.data_parallel_size}"] + [f"{name} {n}" for name, n in sizes.items() if n > 1]
    trained = f", {estimate.trained_parameters:,} trained" if estimate.trained_parameters < estimate.parameters else ""
    rows = [
        ("model", f"{estimate.parameters:,} parameters{trained}, {recipe.training.precision}"),
        ("layout", f"{', '.join(layout)}; {_sharding(recipe.settings)}"),
        (
            "batch",
            f"{batch.global_batch_size} (micro batch {batch.micro_batch_size}), {recipe.training.max_steps} steps",
        ),
        ("data", recipe.data.path or "synthetic batches; give --data to train on real ones"),
        *_samples(recipe),
        ("learning", _learning(recipe)),
        ("weights", _weights(recipe)),
        ("work", f"{estimate.flops_per_step:.3g} FLOPs a step"),
        *_memory(recipe),
    ]
    asked = verdict.rehearsed or recipe
    if changed := changes(find_family(asked.family).preset(asked.model).architecture, asked.architecture):
        rows.insert(1, ("architecture", f"that of {asked.model}, with {' '.join(changed)}"))
    if recipe.custom.customize:
        rows.append(("customized", f"by {recipe.custom.customize}; the checks and the estimate do not know its effect"))
    for name, value in recipe.settings.items():
        if reason := recipe.implied_by(name):
            rows.append(("implied", f"{as_typed(name, value)}, by {reason}"))
    if recipe.hardware.is_cpu:
        rows += [("not exercised", what) for what in not_exercised(verdict.rehearsed or recipe)]
    warnings = f"\n\n{plural(len(verdict.warnings), 'warning')}\n{table(verdict.warnings)}" if verdict.warnings else ""
    return f"{headline(verdict)}\n{_rows(rows)}{warnings}"


def settings(recipe: Recipe) -> str:
    """Each value that was given or differs from the preset's, with its origin."""
    preset = make_recipe(find_family(recipe.family), recipe.model, {}).settings
    rows = [
        (as_typed(name, value), recipe.origin(name), "" if value == preset[name] else f"preset: {preset[name]}")
        for name, value in recipe.settings.items()
        if value != preset[name] or recipe.was_given(name)
    ]
    lines = [f"  {setting:<32} {origin:<36} {before}".rstrip() for setting, origin, before in rows]
    return "\n".join([f"settings; all {'others ' if rows else ''}are those of {recipe.model}", *lines])


def progress(recipe: Recipe, stream: TextIO) -> Callable[[dict[str, Any]], None]:
    """A function that prints steps: the first, the last, the validated ones, and one every two seconds between."""
    import statistics  # only here, to keep a dry run quick
    from datetime import timedelta

    last, shown_at, recent = recipe.training.max_steps, 0.0, deque[float](maxlen=20)

    def show(step: dict[str, Any]) -> None:
        nonlocal shown_at
        recent.append(step["seconds"])
        if step["step"] in (1, last) or "val_loss" in step or time.monotonic() - shown_at >= 2:
            shown_at = time.monotonic()
            line = f"  step {step['step']:>{len(str(last))}}/{last}"
            if is_emulated():
                return print(f"{line}  (emulated)", file=stream, flush=True)
            line += f"  loss {step['loss']:.4f}  {step['seconds']:.2f} s"
            line += " (CPU)" if recipe.hardware.is_cpu else ""
            line += f"  validation loss {step['val_loss']:.4f}" if "val_loss" in step else ""
            if len(recent) > 2 and (left := (recipe.saving.stop_after or last) - step["step"]):  # the first are slow
                line += f"  {timedelta(seconds=round(left * statistics.median(recent)))} left"
            print(line, file=stream, flush=True)

    return show


def _measured(result: dict[str, Any], steps: list[dict[str, Any]]) -> list[tuple[str, str]]:
    import statistics  # only here, to keep a dry run quick

    rows = [("loss", f"{steps[0]['loss']:.4f} at first, {steps[-1]['loss']:.4f} at last")]
    if validated := result.get("validation"):
        best = min(validated, key=lambda each: each["loss"])
        rows.append(
            ("validation", f"{validated[-1]['loss']:.4f} at last; lowest at step {best['step']}, {best['loss']:.4f}")
        )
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
    rows = [("in effect", _sharding(live))]
    if network := live.get("network"):
        rows.append(("network", f"NCCL fell back on TCP; {TCP_ADVICE}" if network == TCP else network))
    if compiled := live.get("compiled_fraction"):
        rows.append(("compiled", f"{compiled:.0%} of the blocks' weights"))
    if live["fsdp_double_buffer"]:
        blocks = f"{some(live['pooled_blocks'], most=4)} ({live['pooled_fraction']:.0%} of the blocks' weights)"
        rows.append(("double buffers", f"{size(live['pool_bytes'])} ({live['allocator']}), for {blocks}"))
    return rows


def outcome(result: dict[str, Any], steps: list[dict[str, Any]]) -> str:
    steps = [step for step in steps if "loss" in step and "seconds" in step]
    title, rows, tail = f"{result['state']} after {plural(len(steps), 'step')}", [], ""
    if result.get("reason"):
        rows.append(("reason", result["reason"]))
    if RunFolder(Path(result["run_dir"])).is_emulated:
        title += " on an emulated GPU, which measures no loss or time"
    elif steps:
        rows += _measured(result, steps)
    if steps and result["effective"]:
        rows += _in_effect(result["effective"])
    if profiles := sorted(path.name for path in Path(result["run_dir"], "profiles").glob("*")):
        rows.append(("profiles/", some(profiles, most=4)))
    if sampled := samples_in(Path(result["run_dir"])):
        rows.append(("samples/", f"of {plural(len(sampled), 'step')}, up to {max(sampled)}; an HTML report shows them"))
    if result.get("checkpoint"):
        rows.append(("checkpoint", f"{result['checkpoint']}; --resume, export and sample take the run folder"))
    if result.get("best_checkpoint") not in (None, result.get("checkpoint")):
        rows.append(("best kept", f"{result['best_checkpoint']}; export and sample take it too"))
    if error := result["error"]:
        rows += [("cause" if error["rank"] is None else f"rank {error['rank']}", error["message"])]
        rows += [("log", error["log"])]
        with contextlib.suppress(OSError):
            lines = excerpt(Path(error["log"]).read_text(errors="replace"), error["message"])
            tail = "\n\nfrom that log:\n" + "\n".join(f"  | {line[:300]}" for line in lines)
    return f"{title}\n{_rows([*rows, ('run folder', result['run_dir'])])}{tail}"


def presets(families: list[Family]) -> str:
    lines = [f"{'family':<11}{'preset':<17}{'parameters':>15}"]
    for family in families:
        for preset in family.presets:
            lines.append(f"{family.name:<11}{preset.name:<17}{preset.architecture.parameters:>15,}  {preset.summary}")
    return "\n".join(lines)
