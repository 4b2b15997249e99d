"""From what was typed, and the machine it was typed on, to a recipe, its launch and their faults."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import ceil
from typing import Any

from launchers.machine import build_faults, detected_options, disk_faults, idle_gpus, launch_faults, machine_faults
from launchers.nsys import nsys_faults
from launchers.overlay.folder import Overlay
from launchers.settings import Launch
from launchers.slurm.checks import job_faults
from launchers.slurm.cluster import Cluster
from launchers.slurm.findings import Findings
from launchers.slurm.preflight import cluster_faults, within_nodes
from launchers.slurm.script import sbatch_script
from perf_scripts.planning.config import Merged, merge
from perf_scripts.planning.parser import SECRETS_TAKEN, Command, all_options
from perf_scripts.sizing.settings import Sizing
from recipes.api.recipe import Recipe
from recipes.checks import faults_of, warnings_of
from recipes.checks.downloads import download_faults, downloads, uncached
from recipes.checks.fitting import fitted
from recipes.checks.installed import stack_faults, version_of
from recipes.checks.presets import MOST_CPU_PARAMETERS
from recipes.checks.resuming import first_step
from recipes.checks.toolchain import OF_A_PYTHON, TOOLS, toolchain_faults
from recipes.datasets.indexed import has_samples
from recipes.datasets.summary import summary_of
from recipes.estimate.peak import fits
from recipes.estimate.step_time import as_duration, run_seconds
from recipes.files.memo import from_memory, remembered
from recipes.resolving.defaults import resolve
from recipes.resolving.presets import preset_for
from recipes.resolving.rehearsal import not_exercised, rehearsal_of
from recipes.spec.accelerators import NVIDIA
from recipes.spec.data import Text
from recipes.spec.devices import vendor_of
from recipes.spec.family import Family, find_family
from recipes.spec.faults import Fault, RecipeError, plural, refusal, some
from recipes.spec.features.batch import AUTO
from recipes.spec.features.hardware import CPU
from recipes.spec.fixes import any_of, drop, use
from recipes.spec.options import BOOLEAN_WORDS, accept, flag, make_part, options_of
from recipes.spec.plan import GIVEN, Plan
from recipes.stored.hub import fetching
from recipes.stored.plans import plan_as_json

READ_THERE = {"data", "init_from", "init_adapter", "resume"}  # the paths from whose files other options follow


@dataclass
class Verdict:
    recipe: Recipe  # the one to run
    launch: Launch
    cluster: Cluster | None  # None for a local run
    faults: list[Fault]
    warnings: list[Fault]
    chosen_because: str | None = None  # why this preset, if the user named none
    rehearsed: Recipe | None = None  # the one that `recipe` stands in for
    sbatch: str | None = None

    def as_json(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "warnings": [warning.as_json() for warning in self.warnings],
            "plan": plan_as_json(recipe),
            "estimate": asdict(recipe.estimate()),
            "sbatch": self.sbatch,
            "rehearsed": self.rehearsed and plan_as_json(self.rehearsed),
            "not_exercised": not_exercised(self.rehearsed or recipe) if recipe.hardware.is_cpu else [],
            "data": summary_of(recipe.data).as_json() | {"shown": []},
            "synthetic_data": recipe.data.path is None,
        }


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _as_for_the_workers(launch: Launch) -> contextlib.AbstractContextManager[None]:
    return with_variables(launch.variables) if launch.variables else contextlib.nullcontext()


def judge(family: Family, command: Command, is_trial: bool = False) -> Verdict:
    """Resolve a command to a recipe, and find all its faults.

    Raises RecipeError if there is no telling which recipe was meant. The trial of a fix has no warnings and no
    script: it reads no sample, fetches no weights, and asks no cluster.
    """
    merged = merge(family, command)
    values = {name: value for name, value in merged.values.items() if name != "model"}
    given, value_faults = accept(all_options(family), values, family.name)
    faults = merged.faults + value_faults
    launch, cluster = _launch(given, merged, faults)
    if cluster and cluster.host:  # these are paths of the cluster, which nothing here may complete
        paths = ["overlay", *(name for name, option in family.options.items() if option.path)]
        given |= {name: values[name] for name in paths if name in given}
        launch = replace(launch, overlay=given.get("overlay"))
    with _as_for_the_workers(launch), fetching(not launch.skip_import_checkpoint):  # for the rules about them
        is_remote = bool(cluster and cluster.host)
        unread = (
            _read_on_the_cluster(family, merged, given, cluster, launch, faults) if is_remote and not is_trial else []
        )
        with from_memory() if is_remote else contextlib.nullcontext():
            given |= _as_found_there(family, given) if is_remote else {}
            recipe, reason = _recipe(family, merged, given, cluster, faults)
        recipe, doubts = _size_batch(recipe, given, launch, faults)
        if recipe.data.path and not (is_remote or is_trial):
            from recipes.resolving.data import fetch_tokenizer  # only when there is data, to keep a dry run quick

            fetch_tokenizer(recipe)
        found = faults_of(recipe, read_files=not is_remote, read_samples=not is_trial)
    (doubts if command.dry_run else faults).extend(unread)  # a dry run may be made away from the cluster's network
    # Defaults stand in for the values that were refused, and faults of theirs would only mislead.
    refused = values.keys() - given.keys()
    faults += [fault for fault in found if refused.isdisjoint(fault.options)]
    if command.show_samples is not None and not recipe.data.path and "data" not in refused:
        faults.append(Fault("usage", "--show-samples needs --data", drop("show_samples")))
    warnings = [] if is_trial else warnings_of(recipe) + doubts + idle_gpus(recipe)
    if not (faults or is_trial or unread):
        (warnings if command.dry_run or command.rehearse else faults).extend(_unknown_length(recipe))
    verdict = Verdict(recipe, launch, cluster, faults + list(launch.faults()), warnings, reason)
    with _as_for_the_workers(launch):  # which may move the Hugging Face cache
        if cluster:
            _plan_for_slurm(verdict, cluster, is_trial)
        if command.rehearse:
            _rehearse(verdict, is_trial)
        if command.show_samples is not None and (why := _why_no_samples(verdict)):
            verdict.faults.append(Fault("usage", f"--show-samples has nothing to show: {why}", drop("show_samples")))
        if command.trace and not launch.overlay:  # whose Python finds its faults as the trace starts
            from launchers.trace import trace_faults  # only here, to keep a dry run quick

            verdict.faults += trace_faults(verdict.rehearsed or verdict.recipe)
        if command.write_only:
            verdict.faults += _write_only_faults(verdict, command)
        if command.rehearse and verdict.faults:
            return verdict
        if command.dry_run:
            _look_ahead(verdict)
        else:
            _ask_the_machines(verdict, submits=not command.write_only, is_trial=is_trial)
    return verdict


def _read_on_the_cluster(
    family: Family, merged: Merged, given: dict[str, Any], cluster: Cluster | None, launch: Launch, faults: list[Fault]
) -> list[Fault]:
    """Add the faults of the plan's files there to `faults`. Returns why they could not be read, if so."""
    options = {name: value for name, value in given.items() if name in family.options and name != "customize"}
    if not (cluster and options.keys() & READ_THERE) or faults or list(cluster.login_faults()):
        return []
    from launchers.slurm.reading import NotRead, read_there  # only here, to keep a dry run quick

    usual = "tiny" if given.get("gpu") == CPU and "init_from" not in given else None
    model = family.preset(merged.values["model"]).name if "model" in merged.values else usual
    try:
        faults += read_there(cluster, family.name, model, options, launch.overlay)
    except NotRead as error:
        return [error.fault]
    return []


def _as_found_there(family: Family, given: dict[str, Any]) -> dict[str, Any]:
    paths = {name: given[name] for name, option in family.options.items() if option.path and name in given}
    return {name: remembered(("path", path), partial(str, path)) for name, path in paths.items()}


def _unknown_length(recipe: Recipe) -> Iterator[Fault]:
    """A full preset on real data is not run for a number of steps that nothing chose."""
    is_full = not find_family(recipe.family).preset(recipe.model).is_twin
    if is_full and recipe.data.path and recipe.origin("max_steps") == "default":
        message = "the length of the run follows the size of --data, which could not be counted"
        fix = "give --max-steps; or, where the data is, install '.[data]' and the tokenizer, and drop --no-data-check"
        yield Fault("length", message, fix)


def _why_no_samples(verdict: Verdict) -> str | None:
    data = verdict.recipe.data
    if isinstance(data, Text) and data.path and not has_samples(data):
        return "--data holds tokens, and no text"
    if names := [each.name for each in uncached(verdict.recipe) if each.option == "tokenizer"]:
        return f"the tokenizer {names[0]} is not in the cache"
    return f"--data is on {verdict.cluster.host}" if verdict.cluster and verdict.cluster.host else None


def _write_only_faults(verdict: Verdict, command: Command) -> Iterator[Fault]:
    cluster = verdict.cluster
    if not cluster:
        yield Fault("usage", "--write-only is for a job on Slurm", "give --launcher slurm, and no --rehearse")
    elif command.dry_run or cluster.detach:
        other = "--dry-run" if command.dry_run else "--detach"
        yield Fault("usage", f"--write-only and {other} contradict each other", "keep one")
    elif {"'", '"'} & set(cluster.remote_dir or "" if cluster.host else os.path.abspath(verdict.launch.log_dir)):
        yield Fault("slurm", "sbatch would not read the quote in the run folder's path as typed", "choose another")


def recipe_for_any_machine(family: Family, command: Command) -> Recipe:
    """What a command that names its preset resolves to, with nothing detected. Raises the faults of its values."""
    merged = merge(family, command)
    given, faults = accept(all_options(family), {k: v for k, v in merged.values.items() if k != "model"}, family.name)
    if merged.faults + faults:
        raise RecipeError(merged.faults + faults)
    kept = {name: value for name, value in given.items() if name in family.options}
    if kept.get("micro_batch_size") == AUTO:
        raise refusal("value", "a search chooses the micro batch by itself", drop("micro_batch_size"))
    return Recipe.of(resolve(family, family.preset(merged.values["model"]), kept))


def _size_batch(
    recipe: Recipe, given: dict[str, Any], launch: Launch, faults: list[Fault]
) -> tuple[Recipe, list[Fault]]:
    try:
        if given.get("micro_batch_size") == AUTO:
            return make_part(Sizing, given).apply(recipe, launch.log_dir)
    except RecipeError as error:
        faults += error.faults
    else:
        if idle := [option.name for option in options_of(Sizing) if given.get(option.name)]:
            fix = any_of([{"micro_batch_size": AUTO}, dict.fromkeys(idle)])
            faults.append(Fault("auto-batch", f"{some(list(map(flag, idle)))} would have no effect", fix))
    return recipe, []


def _launch(given: dict[str, Any], merged: Merged, faults: list[Fault]) -> tuple[Launch, Cluster | None]:
    slurm = [option.name for option in options_of(Cluster) if given.get(option.name, False) is not False]
    launch = make_part(Launch, {"launcher": "slurm" if slurm else "local"} | given)
    if launch.launcher == "slurm":
        return launch, make_part(Cluster, given)
    # A flag wins over a file, so --launcher local sets a file's cluster aside. Between flags, it is a contradiction.
    if clashing := [flag(name) for name in slurm if merged.origins[name] in (GIVEN, merged.origins["launcher"])]:
        faults.append(Fault("launcher", f"{some(clashing)} would have no effect on a local run", use(launcher="slurm")))
    return launch, None


def _recipe(
    family: Family, merged: Merged, accepted: dict[str, Any], cluster: Cluster | None, faults: list[Fault]
) -> tuple[Recipe, str | None]:
    given = {name: value for name, value in accepted.items() if name in family.options}
    detected = {} if cluster or given.get("gpu") == CPU else detected_options(given)
    if "model" in merged.values:
        try:
            plan, reason = resolve(family, family.preset(merged.values["model"]), given, detected), None
        except RecipeError as error:
            raise RecipeError([*error.faults, *faults]) from None
    elif published := preset_for(family, given):
        preset, dimensions = published
        plan, reason = resolve(family, preset, given, detected | dimensions), "--init-from has its architecture"
        if not (cluster or detected or "gpu" in given) and plan.architecture.parameters <= MOST_CPU_PARAMETERS:
            plan = resolve(family, preset, given, {"gpu": CPU, "num_gpus": 2} | dimensions)
        reason += ", with other sizes" if dimensions else ""
    elif cluster and given.get("gpu") != CPU:
        plan, reason = resolve(family, family.presets[0], given), "it is the family's first"
    else:
        plan, reason = _largest_that_fits(family, given, detected)
    origins = tuple((name, merged.origins[name] if name in given else origin) for name, origin in plan.origins)
    return Recipe.of(fitted(replace(plan, origins=origins))), reason


def _largest_that_fits(family: Family, given: dict[str, Any], detected: dict[str, Any]) -> tuple[Plan, str]:
    preset, reason = family.preset("tiny"), "no larger preset fits"
    if resolve(family, preset, given, detected, reads_samples=False).hardware.is_cpu:
        reason = "CPU ranks were asked for" if "gpu" in given else "no GPU was found"
    elif given.get("data") and given.get("finetune", "none") != "none":  # whose weights it is must not follow the GPU
        preset, reason = family.presets[0], "it is the family's first"
    else:
        full = (each for each in family.presets if not (each.is_twin or each.by_name_only))
        if fitting := [each for each in full if fits(resolve(family, each, given, detected, reads_samples=False))]:
            preset = max(fitting, key=lambda each: each.architecture.parameters)
            reason = "it is the largest preset that fits"
    return resolve(family, preset, given, detected), reason


def _plan_for_slurm(verdict: Verdict, cluster: Cluster, is_trial: bool) -> None:
    recipe, launch = verdict.recipe, verdict.launch
    verdict.faults += job_faults(recipe, cluster, launch)
    if cluster.vboost and vendor_of(recipe.hardware.gpu) != NVIDIA:
        message = f"--vboost calls nvidia-smi, and this plan is for {recipe.hardware.gpu}"
        verdict.faults.append(Fault("nvidia-only", message, drop("vboost")))
    if not (verdict.faults or is_trial):
        verdict.sbatch = sbatch_script(recipe, cluster, launch)
        findings = Findings.remembered(cluster, launch)
        verdict.warnings += findings.warnings(recipe, cluster) if findings else []
        verdict.warnings += _time_warnings(recipe, cluster)
    if cluster.host and (secrets := os.getenv(SECRETS_TAKEN, "").split()):
        message = f"{' and '.join(secrets)} would have to be written to a file to reach {cluster.host}"
        verdict.faults.append(Fault("secret", message, "log in to the service there, and drop the flag"))
    if cluster.host and recipe.data.path:
        message = f"the samples of --data are counted on {cluster.host}, but a bad one is not named before the job"
        verdict.warnings.append(Fault("remote-files", message, "run this with --dry-run there, to check each sample"))
    if cluster.host and (names := [each.name for each in downloads(recipe)]):
        message = f"the job downloads {some(names)}, unless the cluster's cache has it"
        verdict.warnings.append(Fault("download", message, "where nodes have no network, launch from the login node"))


def _time_warnings(recipe: Recipe, cluster: Cluster) -> Iterator[Fault]:
    starts = 1 + cluster.most_requeues if recipe.saving.save else 1
    if (seconds := run_seconds(recipe, first_step(recipe))) and seconds > starts * cluster.limit_seconds:
        covered = f"{plural(starts, 'start')} of --time-limit {cluster.time_limit} cannot cover that"
        needed = f"; or --requeues {ceil(1.5 * seconds / cluster.limit_seconds)}" if recipe.saving.save else ""
        message = f"the run is modelled to take {as_duration(seconds)}, and {covered}"
        yield Fault("duration", message, f"a longer --time-limit{needed}")


def _rehearse(verdict: Verdict, is_trial: bool) -> None:
    verdict.faults = [fault for fault in verdict.faults if fault.rule != "needs-gpus"]
    verdict.cluster = None
    if not verdict.faults and (twin := rehearsal_of(verdict.recipe)) is not verdict.recipe:
        verdict.recipe, verdict.rehearsed = twin, verdict.recipe
        verdict.faults = faults_of(twin, read_samples=not is_trial)


def _look_ahead(verdict: Verdict) -> None:
    """What a dry run can tell of the machines. The plan may be meant for others, so some faults only warn."""
    recipe, cluster = verdict.recipe, verdict.cluster
    if cluster and cluster.host:
        return
    elsewhere = [] if cluster else machine_faults(recipe)
    runs_from_here = bool(shutil.which("sbatch")) if cluster else not elsewhere
    verdict.warnings += elsewhere
    (verdict.faults if runs_from_here else verdict.warnings).extend(disk_faults(recipe, verdict.launch.log_dir))
    if verdict.launch.overlay and not cluster:
        verdict.faults += _python_faults(verdict, OF_A_PYTHON)
    absent = (
        download_faults(recipe, fetch=False)
        if (cluster or verdict.launch.skip_import_checkpoint or recipe.saving.init_from) and not verdict.faults
        else []
    )
    if verdict.launch.skip_import_checkpoint or (
        cluster and BOOLEAN_WORDS.get(os.getenv("HF_HUB_OFFLINE", "").lower())
    ):
        verdict.faults += absent
    else:
        verdict.warnings += [replace(each, fix="none; the launch fetches it before it submits") for each in absent]


def _ask_the_machines(verdict: Verdict, submits: bool, is_trial: bool) -> None:
    recipe, cluster, launch = verdict.recipe, verdict.cluster, verdict.launch
    if submits and not remembered("nemo_run", lambda: version_of("nemo_run")):
        verdict.faults.append(Fault("nemo-run", "launching needs nemo-run", "pip install '.[submit]' in the checkout"))
    is_remote = cluster and cluster.host
    verdict.faults += [] if is_remote else disk_faults(recipe, launch.log_dir)
    verdict.faults += launch_faults(recipe) + nsys_faults(recipe, cluster)
    if cluster is None:
        unfit = machine_faults(recipe)
        verdict.faults += unfit + _python_faults(verdict, () if unfit else TOOLS)
    elif not (cluster.python or cluster.runtime or cluster.host or launch.overlay):  # the nodes run this Python
        verdict.faults += _python_faults(verdict, OF_A_PYTHON)
    if cluster and verdict.sbatch and (submits or is_remote or shutil.which("sinfo")):
        verdict.cluster = cluster = within_nodes(recipe, cluster)
        verdict.sbatch = sbatch_script(recipe, cluster, launch)
        verdict.faults += cluster_faults(recipe, cluster, launch, verdict.sbatch)
    if not (verdict.faults or is_remote or is_trial):
        verdict.faults += download_faults(recipe, fetch=not launch.skip_import_checkpoint)


def _python_faults(verdict: Verdict, tools: Collection[str]) -> list[Fault]:
    """The faults of the Python that workers on this machine run, and of these tools for building kernels."""
    recipe, overlay = verdict.recipe, verdict.launch.overlay
    try:
        if overlay:
            return Overlay.open(overlay).local_faults(recipe, tools)
    except RecipeError as error:
        return list(error.faults)
    return stack_faults(recipe) + build_faults(recipe) or toolchain_faults(recipe, tools)
