"""`--ab FLAG`: a sweep of two cells, with one verdict."""

import contextlib
from typing import Any

from perf_scripts.planning.config import option_keys
from perf_scripts.planning.parser import REPEATS, Command
from perf_scripts.results.comparison import compare, differing
from perf_scripts.sweeps.cells import Cell, Checker
from perf_scripts.sweeps.matrix import axis_of_flag, combinations
from perf_scripts.sweeps.sweep import run_sweep, sides_of
from recipes.spec.family import Family
from recipes.spec.faults import RecipeError, refusal, shown
from recipes.spec.options import flag

DEFAULT_REPEATS = 6  # an even number, so that each side goes first equally often


def run_ab(family: Family, command: Command, report: dict[str, Any]) -> None:
    key, values = axis_of_flag(str(command.ab))
    keys = option_keys(family)
    option = keys.get(key) or keys.get(key := key.removeprefix("no_"))
    is_switch = "=" not in str(command.ab)
    if len(values) != 2 or (is_switch and option and option.kind is not bool):
        message = f"--ab takes a switch, or an option with two values, not {shown(command.ab)}"
        raise refusal("ab", message, f"--ab {flag(key)[2:]}=A,B; megarecipes sweep takes more")
    repeats = DEFAULT_REPEATS if command.repeats is None else REPEATS.accept(command.repeats)
    checker = Checker(family.name, lambda family: command)
    checked = checker.check(combinations([(key, values)]))
    if checked.dropped:
        raise RecipeError(dict.fromkeys(fault for faults in checked.dropped.values() for fault in faults))
    if len(checked.cells) < 2:
        raise refusal("ab", f"both sides of --ab {command.ab} are one plan here", "vary a flag that this run can use")
    a, b = checked.cells
    if is_switch:
        _hold_implied(checker, a, b)
    recipes = [cell.verdict.recipe for cell in checked.cells]
    if any(each.training.max_steps < 2 + len(each.records.profiled_steps(each.training.max_steps)) for each in recipes):
        raise refusal("ab", "no step would be timed past warm-up and profiling", "--max-steps 20")
    report |= b.verdict.as_json()
    if not (sweep := run_sweep(checked, repeats, command, report)):
        return
    if len(sides := sides_of(sweep)) < 2:
        print(f"no verdict: no run of {' or '.join(cell.name for cell in (a, b) if cell not in sides)} finished")
        return
    found = compare(sides[a], sides[b])
    report |= found.as_json()
    print(found)


def _hold_implied(checker: Checker, off: Cell, on: Cell) -> None:
    """Give the `off` side what the flag implies.

    Double buffering turns FSDP on, and otherwise FSDP would be measured.
    """
    before, after = (cell.verdict.rehearsed or cell.verdict.recipe for cell in (off, on))
    changes = differing(before.settings, after.settings)
    held = {name: value for name, (_, value) in changes.items() if after.implied_by(name)}
    with contextlib.suppress(RecipeError):  # then they cannot be had without the flag, and the overview lists them
        if held:
            off.verdict = checker.verdict(
                off.settings, held | ({} if after.saving.init_from else {"model": after.model})
            )
