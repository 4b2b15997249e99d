"""What the terminal shows of a plan."""

from typing import Any

from perf_scripts.planning.verdict import Verdict
from recipes.api.recipe import Recipe
from recipes.checks.fitting import fitted
from recipes.checks.resuming import first_step
from recipes.datasets.summary import summary_of
from recipes.estimate import checkpoint_bytes
from recipes.estimate.state import pooled_fraction
from recipes.estimate.step_time import as_duration, run_seconds
from recipes.models.hf_text import HuggingFace
from recipes.resolving.defaults import resolve
from recipes.resolving.dimensions import changes
from recipes.resolving.rehearsal import not_exercised
from recipes.spec.devices import GB, size
from recipes.spec.family import Family, find_family, preset_of
from recipes.spec.faults import plural, table
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.features.saving import MOST_PAUSE, ROTATED
from recipes.spec.options import as_typed, options_of

BAR = 40


def rows_as_text(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"  {label:<15}{text}" for label, text in rows)


def sharding_of(flags: dict[str, Any]) -> str:
    base = "FSDP" if flags["fsdp"] else "DDP, distributed optimizer" if flags["distributed_optimizer"] else "DDP"
    base += f" within {flags['fsdp_shard_size']} ranks" if flags["fsdp"] and flags.get("fsdp_shard_size") else ""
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


def _learning(recipe: Recipe) -> list[tuple[str, str]]:
    tuning, optimizer = recipe.tuning, recipe.optimizer
    warmup = f"{plural(optimizer.warmup_steps, 'step')} of warm-up" if optimizer.warmup_steps else "no warm-up"
    decay = "" if optimizer.lr_schedule == "constant" else f" decay to {optimizer.min_lr:g}"
    adam = f"betas {optimizer.adam_beta1:g} and {optimizer.adam_beta2:g}, weight decay {optimizer.weight_decay:g}"
    lines = [f"at a rate of {optimizer.lr:g}; {warmup}, then {optimizer.lr_schedule}{decay}; {adam}"]
    if tuning.finetune == "lora":
        separate = ", with joined layers adapted separately" if tuning.lora_separate else ""
        lines.append(f"LoRA of rank {tuning.lora_rank}, alpha {tuning.lora_alpha:g}{separate}")
    if getattr(recipe.architecture, "guidance", False):
        lines.append(f"guidance {recipe.settings['guidance']:g}")
    return [("" if place else "learning", line) for place, line in enumerate(lines)]


def _duration(recipe: Recipe) -> list[tuple[str, str]]:
    seconds = run_seconds(recipe, first_step(recipe))
    return [("duration", f"about {as_duration(seconds)}, modelled, without start-up and saves")] if seconds else []


def _checkpoints(recipe: Recipe) -> list[tuple[str, str]]:
    saving = recipe.saving
    if not saving.save:
        return [("checkpoints", "none; give --save to keep the weights")]
    times = [f"every {n:g} {unit}" for n, unit in ((saving.save_every, "steps"), (saving.save_minutes, "minutes")) if n]
    if recipe.implied_by("save_minutes"):
        times[-1] += f" (less often if that takes over {MOST_PAUSE:.0%} of the time)"
    stay = [f"the newest {saving.keep_last or ROTATED}"]
    stay += ["all those of --save-every"] if saving.save_every and not saving.keep_last else []
    stay += ["the best"] if saving.keep_best else []
    return [
        ("checkpoints", f"{', '.join(times)}, on Ctrl-C or SIGTERM, and at the end"),
        ("", f"{size(checkpoint_bytes(recipe))} each; these stay: {' and '.join(stay)}"),
    ]


def plan(verdict: Verdict) -> str:
    recipe = verdict.recipe
    estimate, batch, saving = recipe.estimate(), recipe.batch, recipe.saving
    sizes = {option.name: getattr(recipe.parallelism, option.name) for option in options_of(Parallelism)}
    layout = [f"dp {recipe.data_parallel_size}"] + [f"{name} {n}" for name, n in sizes.items() if n > 1]
    trained = f", {estimate.trained_parameters:,} trained" if estimate.trained_parameters < estimate.parameters else ""
    rows = [
        ("model", f"{estimate.parameters:,} parameters{trained}, {recipe.training.precision}"),
        ("layout", f"{', '.join(layout)}; {sharding_of(recipe.settings)}"),
        (
            "batch",
            f"{batch.global_batch_size} (micro batch {batch.micro_batch_size}), {recipe.training.max_steps} steps",
        ),
        ("data", recipe.data.path or "synthetic batches; give --data to train on real ones"),
        *_samples(recipe),
        *_learning(recipe),
        ("weights", f"from {source}" if (source := saving.resume or saving.init_from) else "randomly initialized"),
        *_checkpoints(recipe),
        ("work", f"{estimate.flops_per_step:.3g} FLOPs a step"),
        *_duration(recipe),
        *_memory(recipe),
    ]
    asked = verdict.rehearsed or recipe
    if changed := changes(find_family(asked.family).preset(asked.model).architecture, asked.architecture):
        rows.insert(1, ("architecture", f"that of {asked.model}, with {' '.join(changed)}"))
    if isinstance(asked.architecture, HuggingFace):
        rows.insert(1, ("architecture", f"{asked.architecture.model_type}, in transformers' own class"))
    if recipe.custom.customize:
        rows.append(("customized", f"by {recipe.custom.customize}; the checks and the estimate do not know its effect"))
    implied: dict[str, list[str]] = {}
    for name, value in recipe.settings.items():
        if reason := recipe.implied_by(name):
            implied.setdefault(reason, []).append(as_typed(name, value))
    rows += [("implied", f"{' '.join(flags)}, by {reason}") for reason, flags in implied.items()]
    if recipe.hardware.is_cpu:
        rows += [("not exercised", what) for what in not_exercised(verdict.rehearsed or recipe)]
    warnings = f"\n\n{plural(len(verdict.warnings), 'warning')}\n{table(verdict.warnings)}" if verdict.warnings else ""
    return f"{headline(verdict)}\n{rows_as_text(rows)}{warnings}"


def settings(recipe: Recipe) -> str:
    """Each value that was given or differs from the preset's, with its origin."""
    preset = fitted(resolve(find_family(recipe.family), preset_of(recipe), {})).settings
    rows = [
        (as_typed(name, value), recipe.origin(name), "" if value == preset[name] else f"preset: {preset[name]}")
        for name, value in recipe.settings.items()
        if value != preset[name] or recipe.was_given(name)
    ]
    lines = [f"  {setting:<32} {origin:<36} {before}".rstrip() for setting, origin, before in rows]
    return "\n".join([f"settings; all {'others ' if rows else ''}are those of {recipe.model}", *lines])


def presets(families: list[Family]) -> str:
    lines = [f"{'family':<11}{'preset':<17}{'parameters':>15}"]
    for family in families:
        for preset in family.presets:
            lines.append(f"{family.name:<11}{preset.name:<17}{preset.architecture.parameters:>15,}  {preset.summary}")
    return "\n".join(lines)
