"""Settings from a cluster's profile, a config file and --set, merged under the flags."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from launchers.run_folder import RunFolder
from perf_scripts.planning.parser import Command, all_options, sections
from recipes.checks.fitting import fitted
from recipes.files.paths import absolute
from recipes.resolving.defaults import resolve
from recipes.spec.family import Family, preset_of
from recipes.spec.faults import Fault, RecipeError, did_you_mean, refusal, shown
from recipes.spec.features.training import LENGTHS
from recipes.spec.options import Option, assignments, options_of
from recipes.spec.plan import GIVEN, Plan
from recipes.spec.spellings import meant_by
from recipes.spec.yaml import plain_key, read_yaml, user_folder
from recipes.stored.checkpoints import last_checkpoint
from recipes.stored.plans import read_plan

# Where a saved plan had these by default, it gets this release's: they bear on no loss, and the old ones lost work.
RENEWED = ("keep_last", "gpu_memory_gb")


@dataclass
class Merged:
    values: dict[str, Any] = field(default_factory=dict)  # by option name, and "model"; parsed but not yet accepted
    origins: dict[str, str] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)

    def add(self, values: dict[str, Any], origin: str) -> None:
        self.values |= values
        self.origins |= dict.fromkeys(values, origin)


def merge(family: Family, command: Command) -> Merged:
    merged = Merged(faults=list(command.faults))
    keys = option_keys(family)
    try:
        if command.cluster is not None:
            path = profile_path(command.cluster)
            merged.add({"launcher": "slurm"} | _file(family, keys, path, merged.faults), f"{GIVEN} in {path.name}")
        if command.config is not None:
            path = Path(os.path.expanduser(command.config))
            merged.add(_file(family, keys, path, merged.faults, command.sweep_keys), f"{GIVEN} in {path.name}")
    except RecipeError as error:
        raise RecipeError([*merged.faults, *error.faults]) from None
    pairs = [assignment.partition("=") for assignment in command.assignments]
    assigned = _settings(family, keys, ((key, value) for key, _, value in pairs), "--set", merged.faults)
    for name in assigned.keys() & command.values.keys():
        merged.faults.append(Fault("repeated", f"{name} is given by a flag and by --set", "keep one"))
    merged.add(assigned | command.values, GIVEN)
    merged.values = {name: value for name, value in merged.values.items() if value is not None}  # a sweep's `unset`
    if isinstance(run := merged.values.get("resume"), str) and os.path.isdir(os.path.expanduser(run)):
        _resume(family, merged, absolute(run))
    return merged


def _resume(family: Family, merged: Merged, run: Path) -> None:
    """Add the settings of the resumed run's plan to `merged`, where nothing else gave them."""
    checkpoint = last_checkpoint(run)
    if not (checkpoint or (run / "plan.json").is_file()):
        return  # a rule says so
    saved = read_plan(run / "plan.json") if not checkpoint else checkpoint.plan
    # The batch stays, where a preset's would follow the number of devices.
    values = _from_plan(family, saved, run) | {
        "global_batch_size": saved.batch.global_batch_size,
        "stop_after": None,
        "allow_changes": None,
    }
    if "num_gpus" in merged.values:
        values["gpus_per_node"] = None
    if merged.values.keys() & LENGTHS:
        values |= dict.fromkeys(LENGTHS)
    elif values.get("max_steps"):  # the data has changed, and the schedule stays
        values |= dict.fromkeys(LENGTHS[1:])
    if merged.values.keys() & {"warmup_steps", "warmup_ratio"}:
        values |= {"warmup_steps": None, "warmup_ratio": None}
    if saved.custom.customize and (copy := saved.custom.copy_in(run)).exists():
        values["customize"] = f"{copy}:{saved.custom.function}"
    for name, value in values.items():
        if name not in merged.values and value is not None:
            merged.add({name: value}, f"{GIVEN} in the resumed plan")
    job = RunFolder(run).job()
    if job and job["login"]["host"] and merged.values.get("host"):
        merged.values["resume"] = job["run_dir"]  # its checkpoints stayed on the cluster
    elif not checkpoint and saved.saving.resume:
        merged.values["resume"] = saved.saving.resume  # it ended before its own first save


def profile_path(name: str) -> Path:
    folder = Path(user_folder(), "clusters")
    for path in (folder / f"{name}.yaml", folder / f"{name}.yml", Path(os.path.expanduser(name))):
        if os.path.isfile(path):
            return path
    known = sorted(path.stem for path in folder.glob("*.y*ml"))
    fix = did_you_mean(name, known, f"write {folder}/NAME.yaml, or give the path of a profile")
    raise refusal("config", f"there is no cluster profile {shown(name)}", fix)


def option_keys(family: Family) -> dict[str, Option]:
    """Each option under every key that a config may use: its name, `section.name`, and NeMo's long flags."""
    return _keys_of(tuple(sections(family).items()))


@cache
def _keys_of(parts: tuple[tuple[str, type], ...]) -> dict[str, Option]:
    keys = {}
    for section, part in parts:
        for option in options_of(part):
            nemo = [alias for alias in option.aliases if alias.startswith("--")]
            for key in (option.name, f"{section}.{option.name}", f"{section}.{option.field}", *map(plain_key, nemo)):
                keys[key] = option
    return keys


def _file(
    family: Family, keys: dict[str, Option], path: Path, faults: list[Fault], skipped: tuple[str, ...] = ()
) -> dict[str, Any]:
    content = {key: value for key, value in read_yaml(path).items() if plain_key(key) not in skipped}
    if "architecture" in content and "version" in content:
        return _from_plan(family, read_plan(path), path)
    pairs = []
    for key, value in content.items():
        if isinstance(value, dict) and plain_key(key) in sections(family):
            pairs += [(f"{key}.{inner}", item) for inner, item in value.items()]
        elif value is not None or plain_key(key) not in sections(family):
            pairs.append((key, value))
    return _settings(family, keys, iter(pairs), path.name, faults)


def _settings(
    family: Family, keys: dict[str, Option], pairs: Iterator[tuple[str, Any]], source: str, faults: list[Fault]
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        option = keys.get(plain_key(key))
        name = option.name if option else plain_key(key)
        section, dot, path = name.partition(".")
        if section in ("architecture", "arch") and (dot or isinstance(value, dict)):
            values["arch"] = [*values.get("arch", ()), *assignments({path: value} if dot else value)]
        elif name in values:
            faults.append(Fault("repeated", f"{source} gives {name} twice", "keep one"))
        elif option:
            values[name] = parsed_value(option, value)
        elif name == "model":
            values[name] = value
        elif name == "family" and str(value).strip().lower() != family.name:
            faults.append(Fault("config", f"{source} is for {shown(value)}", f"run megarecipes {shown(value)[1:-1]}"))
        elif name != "family":
            meant = meant_by(name, [*keys, "model"])
            fix = (
                f"did you mean {meant}?"
                if meant
                else "drop it; the keys are the flags of --help-all, with their sections"
            )
            faults.append(Fault("unknown-option", f"{source} has the unknown key {shown(key)}", fix))
    return {name: value for name, value in values.items() if value is not None}


def parsed_value(option: Option, value: Any) -> Any:
    if option.kind is tuple and not option.choices and isinstance(value, dict):  # env: {NAME: value}
        return [key if item is None else f"{key}={item}" for key, item in value.items()]
    return option.parse(value) if isinstance(value, str) else value


def _from_plan(family: Family, saved: Plan, path: Path) -> dict[str, Any]:
    """What was given for a saved plan, and whatever else it takes to resolve to the same values again."""
    if saved.family != family.name:
        raise refusal("config", f"{path} is a plan for {saved.family}", f"run megarecipes {saved.family}")
    preset, settings = preset_of(saved), saved.settings
    values = {name: value for name, value in settings.items() if saved.was_given(name) or name == "gpu"}
    values |= {"arch": saved.custom.arch} if saved.custom.arch else {}
    renewed = [name for name in RENEWED if saved.origin(name) == "default"]
    pinnable = {name for name, value in settings.items() if value is not None and name not in renewed}
    for _ in all_options(family):  # pinning one value can move another
        again = fitted(resolve(family, preset, values))
        moved = [name for name, value in again.settings.items() if value != settings[name] and name in pinnable]
        if not moved:
            break
        values[moved[0]] = settings[moved[0]]
    if again.architecture != saved.architecture:
        raise refusal(
            "config", f"the architecture in {path} is not that of {saved.model}", "restore it, or add a preset"
        )
    return {"model": saved.model, **values}
