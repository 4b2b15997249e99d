"""encode images or clips and their captions once, into a cache"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from shlex import quote
from typing import Any, cast

from launchers.run_folder import RunFolder
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.script import sbatch_script
from perf_scripts.planning.config import merge
from perf_scripts.planning.parser import CLUSTER, CONFIG, DRY_RUN, WRITE_ONLY, Command, Parser, model_option
from perf_scripts.planning.verdict import Verdict, judge, with_variables
from perf_scripts.terminal import display
from perf_scripts.terminal.launch import launch, show_dry_run
from recipes.datasets import cache
from recipes.datasets.summary import summary_of
from recipes.files.paths import absolute, is_litter
from recipes.models.denoiser import DenoiserPlan
from recipes.spec.data import OF_THE_NOISE, Captioned
from recipes.spec.family import Family, family_names, find_family
from recipes.spec.faults import Fault, RecipeError, either, plural, refusal, table
from recipes.spec.features.batch import AUTO
from recipes.spec.features.hardware import Hardware
from recipes.spec.options import Option, accept, make_part, option, options_of
from recipes.stored.plans import plan_as_json

WORK = "recipes.backend.prepare:prepare"
ABOUT_DATA = ("data-notes", "remote-files", "machine", "download")  # the warnings that still apply
FOR_TRAINING = (
    "label",
    "requeues",
    "save_seconds",
    "loader_processes",
    "caption_dropout",
    "encode_once",
    "quantize_encoders",
    "train_text_encoder",
    "val_data",
    "val_fraction",
    *OF_THE_NOISE,
)


@dataclass(frozen=True)
class Output:
    out: str = option("", "the cache's folder; run the same command again to finish one that was cut off", path=True)
    format: str = option(
        "safetensors", "the shards' format; with a cache as --data, converts it", choices=cache.FORMATS
    )
    shard_size: int = option(64, "samples in a shard, which a rank holds in memory until it is written", most=2**16)


def run(arguments: list[str], report: dict[str, Any]) -> None:
    family = _family(arguments)
    command, output = _parse(family, arguments[1:])
    verdict = judge(family, command)
    recipe, cluster = verdict.recipe, verdict.cluster
    if len(recipe.data.sources) > 1:
        raise refusal("usage", "prepare takes one source of --data", "prepare a cache of each, and mix those")
    # No denoiser is built, so its size does not matter. Nor does it in a conversion on CPU ranks.
    verdict.warnings = [each for each in verdict.warnings if each.rule in ABOUT_DATA and "encoded" not in each.options]
    converts_full_size = _plan_of(verdict).data.encoded and not family.preset(recipe.model).is_twin
    faults = [
        each
        for each in verdict.faults
        if each.rule != "compiler" and not (each.rule == "cpu-ranks" and converts_full_size)
    ]
    if summary_of(recipe.data).has_masks:
        faults.append(
            Fault("data", "a cache cannot hold the masks of --data", "train on the folder, with --encode-once")
        )
    if not (cluster and cluster.host):
        output = replace(output, out=str(absolute(output.out)))
    warnings = [each.as_json() for each in verdict.warnings]
    report |= {"plan": plan_as_json(recipe), "warnings": warnings, "cache": output.out}
    if faults := faults + list(_output_faults(verdict, output)):
        raise RecipeError(faults)
    if cluster:
        verdict.cluster = _for_preparing(cluster, recipe.model, output.out)
        report["sbatch"] = verdict.sbatch = _script(verdict, verdict.cluster)
    print(_overview(verdict, output), end="\n\n", flush=True)
    if command.dry_run:
        return show_dry_run(verdict)
    folder = RunFolder.for_checked(recipe, verdict.launch.log_dir, work={"function": WORK, **asdict(output)})
    launch(verdict, folder, report, command.write_only)
    report |= {name: step[name] for step in folder.steps()[-1:] for name in ("samples", "skipped")}


def _plan_of(verdict: Verdict) -> DenoiserPlan:
    return cast(DenoiserPlan, verdict.recipe)  # `_family` admits no other kind


def _script(verdict: Verdict, cluster: Cluster) -> str:
    with with_variables(verdict.launch.variables):
        return sbatch_script(verdict.recipe, cluster, verdict.launch)


def _for_preparing(cluster: Cluster, model: str, out: str) -> Cluster:
    """The cluster's settings with the job's name, and with the cache's folder made and mounted for a container."""
    if cluster.runtime:
        setup = "\n".join(filter(None, [cluster.setup, f"mkdir -p {quote(out)}"]))
        cluster = replace(cluster, mounts=(*cluster.mounts, f"{out}:{out}"), setup=setup)
    return replace(cluster, job_name=cluster.job_name or f"prepare-{model}")


def _family(arguments: list[str]) -> Family:
    names = [name for name in family_names() if issubclass(find_family(name).data, Captioned)]
    if arguments[:1] and arguments[0] in names:
        return find_family(arguments[0])
    usage = f"megarecipes prepare {'|'.join(names)} --data PATH --out FOLDER [flags]"
    if {"-h", "--help"} & set(arguments):
        print(f"usage: {usage}\n\n{__doc__}\n\nmegarecipes prepare {names[0]} --help lists the flags.")
        sys.exit(0)
    raise refusal("usage", f"prepare takes {either(names)} first", usage)


def _parse(family: Family, arguments: list[str]) -> tuple[Command, Output]:
    """Parse the flags that bear on encoding. A config may be that of the training, whose other keys are passed over."""
    batch = replace(family.options["micro_batch_size"], help="samples that a rank encodes at once", words=())
    precision = replace(family.options["precision"], help="the training's; the text encoders run in bf16 unless fp32")
    groups: dict[str, Sequence[Option]] = {
        "run": [model_option("the preset that will train on the cache"), CONFIG, CLUSTER, DRY_RUN, WRITE_ONLY],
        "custom": [family.options["arch"]],
        "cache": options_of(Output),
        "data": [
            *(each for each in options_of(family.parts["data"]) if each.name not in FOR_TRAINING),
            batch,
            precision,
        ],
        "hardware": options_of(Hardware),
        "launch": [each for each in options_of(Launch) if each.name not in FOR_TRAINING],
        "slurm": [each for each in options_of(Cluster) if each.name not in FOR_TRAINING],
    }
    parser = Parser(f"prepare {family.name}", __doc__, groups)
    command, known = parser.command(arguments), parser.options
    own, faults = accept(known, {each.name: command.values.pop(each.name, None) for each in groups["cache"]}, "prepare")
    merged = merge(family, replace(command, faults=command.faults + faults))
    kept = {name: value for name, value in merged.values.items() if name in known and value != AUTO}
    if not (kept.get("data") and own.get("out")):
        missing = Fault("usage", "prepare needs --data and --out", "name the samples, and a folder for the cache")
        raise RecipeError([*merged.faults, missing])
    flags = replace(
        command,
        values=kept | {"memory_check": False, "save": False, "max_steps": 1},
        config=None,
        cluster=None,
        faults=merged.faults,
    )
    return flags, make_part(Output, own)


def _output_faults(verdict: Verdict, output: Output) -> Iterator[Fault]:
    out, recipe, cluster, elsewhere = Path(output.out), verdict.recipe, verdict.cluster, "name a new folder in --out"
    if cluster and cluster.runtime and set(output.out) & set(",:\n"):
        yield Fault("out", f"{output.out!r} cannot be mounted: it has a comma, a colon or a line break", elsewhere)
    if cluster and cluster.host:  # the first rank compares the cache there with the recipe
        if not out.is_absolute():
            yield Fault("out", f"{out} is relative, and the job starts in its run folder", "give its whole path there")
        return
    nearest = next(each for each in (out, *out.parents) if os.path.lexists(each))
    written = {"--out": out, "--log-dir": Path(verdict.launch.log_dir).expanduser()}
    source = os.path.realpath(recipe.data.location)
    if inside := [name for name, path in written.items() if Path(os.path.realpath(path)).is_relative_to(source)]:
        yield Fault("out", f"{inside[0]} is within --data, and would be read as part of it", "name a folder outside")
    elif not nearest.is_dir() or not os.access(nearest, os.W_OK | os.R_OK):
        yield Fault("out", f"{nearest} is not a folder that you can write to", elsewhere)
    elif cache.is_cache(out):
        digest = cache.source_digest(recipe.data.location)
        layout = {"format": output.format, "shard_size": output.shard_size, "source_digest": digest}
        yield from (Fault.of("out", finding) for finding in cache.conflicts(out, _plan_of(verdict), layout))
    elif nearest == out and not all(map(is_litter, os.listdir(out))):
        yield Fault("out", f"--out {out} holds other files than a cache's", elsewhere)


def _overview(verdict: Verdict, output: Output) -> str:
    data = _plan_of(verdict).data
    size = "; ".join(summary_of(data).shapes) or f"{data.height} x {data.width}"
    rows = {
        "data": f"{data.path}, encoded already" if data.encoded else data.path,
        "encoders": data.encoders or "the twin's seeded ones",
        "samples": f"{size}; with {data.text_length} tokens of text",
        "cache": f"{output.out}, in {output.format} shards of {output.shard_size}",
    }
    lines = [f"preparing for {display.headline(verdict)}", *(f"  {name:<15}{text}" for name, text in rows.items())]
    if verdict.warnings:
        lines += ["", plural(len(verdict.warnings), "warning"), table(verdict.warnings)]
    return "\n".join(lines)
