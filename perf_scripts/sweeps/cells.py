"""Checks each combination of a matrix. The sound ones become cells, and those with one plan become one cell."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from launchers.credentials import spells_out_a_secret
from perf_scripts.planning.config import merge, option_keys, parsed_value
from perf_scripts.planning.parser import Command
from perf_scripts.planning.verdict import Verdict, judge
from perf_scripts.sweeps.matrix import name_of
from recipes.spec.family import Family, family_names, find_family
from recipes.spec.faults import Fault, RecipeError, did_you_mean, either, refusal, shown
from recipes.spec.features.saving import SAVE_OPTIONS
from recipes.spec.options import flag
from recipes.spec.plan import GIVEN

# These belong to the sweep as a whole.
SHARED = ("log_dir", "launcher", "detach")


@dataclass(eq=False)
class Cell:
    name: str
    settings: dict[str, Any]
    verdict: Verdict
    same_as: list[str] = field(default_factory=list)  # the combinations that were merged into it

    @property
    def work(self) -> tuple[object, ...]:
        launch = self.verdict.launch
        return self.verdict.recipe.values, launch.variables, launch.overlay, self.verdict.cluster


@dataclass
class Checked:
    cells: list[Cell] = field(default_factory=list)
    dropped: dict[str, list[Fault]] = field(default_factory=dict)

    def add(self, cell: Cell) -> None:
        if twin := next((each for each in self.cells if each.work == cell.work), None):
            twin.same_as.append(cell.name)
        else:
            self.cells.append(cell)

    def dropped_as_json(self) -> list[dict[str, Any]]:
        return [{"name": name, "faults": [each.as_json() for each in faults]} for name, faults in self.dropped.items()]


class Checker:
    """Checks the cells of a sweep. `command_for` gives the flags that all cells share, as a family reads them."""

    def __init__(self, family: str | None, command_for: Callable[[Family], Command], model: str | None = None) -> None:
        self.family, self.command_for, self.model = family, command_for, model

    def check(self, combinations: list[dict[str, Any]]) -> Checked:
        # A cell that is dropped still has its name shown and stored.
        if any(spells_out_a_secret(str(value)) for settings in combinations for value in settings.values()):
            raise refusal("secret", "a varied value holds what looks like a secret", "export it in the shell")
        checked = self._check(combinations, {})
        # Left to choose, each cell might take another preset. All take the smallest that any of them chose.
        chosen: dict[str, set[tuple[int, str]]] = {}
        for verdict in (cell.verdict for cell in checked.cells if cell.verdict.chosen_because):
            recipe = verdict.rehearsed or verdict.recipe
            chosen.setdefault(recipe.family, set()).add((recipe.architecture.parameters, recipe.model))
        pinned = {family: min(presets)[1] for family, presets in chosen.items() if len(presets) > 1}
        return self._check(combinations, pinned) if pinned else checked

    def family_of(self, settings: dict[str, Any]) -> Family:
        """A cell's family. Where none is named, it is the one that has the preset."""
        if name := settings.get("family") or self.family:
            return find_family(str(name).strip().lower())
        model = str(settings.get("model") or self.model).strip().lower()
        families = [find_family(name) for name in family_names()]
        owners = [family for family in families if any(preset.name == model for preset in family.presets)]
        if len(owners) != 1:
            raise refusal(
                "family", "the sweep names no family", f"megarecipes sweep FAMILY, with {either(family_names())}"
            )
        return owners[0]

    def verdict(self, settings: dict[str, Any], also: dict[str, Any] | None = None) -> Verdict:
        """Judge one cell, and raise its faults. `also` holds more parsed values, by option."""
        family = self.family_of(settings)
        command = self.command_for(family)
        if command.write_only:
            raise refusal("sweep", "a sweep submits its runs itself", "drop --write-only")
        values = command.values | (also or {}) | _values(family, command, settings)
        # A cell is a measurement. Real data or published weights do not make it write checkpoints.
        if not {"save", *SAVE_OPTIONS} & {*values, *merge(family, command).values}:
            values["save"] = False
        verdict = judge(family, replace(command, values=values))
        if verdict.launch.label:
            verdict.faults.append(Fault("sweep", "the runs of a sweep take their cells' names", "drop --label"))
        if verdict.recipe.records.memory_profile_dir:
            verdict.faults.append(
                Fault("sweep", "each run would overwrite the last one's snapshots", "drop --memory-profile-dir")
            )
        if faults := verdict.faults:
            raise RecipeError(faults)
        return verdict

    def _check(self, combinations: list[dict[str, Any]], presets: dict[str, str]) -> Checked:
        checked = Checked()
        for settings in combinations:
            name = name_of(settings) or "as given"
            try:
                family = self.family_of(settings).name
                verdict = self.verdict(settings, {"model": presets[family]} if family in presets else None)
                checked.add(Cell(name, settings, verdict))
            except RecipeError as error:
                checked.dropped[name] = list(error.faults)
        return checked


def _values(family: Family, command: Command, settings: dict[str, Any]) -> dict[str, Any]:
    keys, fixed, values = option_keys(family), merge(family, command).origins, {}
    for key, value in settings.items():
        if key == "family":
            continue
        if key not in (*keys, "model"):
            fix = did_you_mean(key, [*keys, "model"], "drop it; --help-all lists the options")
            raise refusal("unknown-option", f"{family.name} has no option {shown(key)}", fix)
        name = keys[key].name if key in keys else key
        if name in SHARED:
            raise refusal("sweep", f"all cells of a sweep share {flag(name)}", "give it one value, as a flag")
        if fixed.get(name) == GIVEN or name in values:
            raise refusal("repeated", f"{flag(name)} is both varied and given", "keep one")
        values[name] = parsed_value(keys[key], value) if key in keys else value
    return values
