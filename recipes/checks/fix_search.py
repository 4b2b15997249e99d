"""The search for the cheapest change of options that passes the checks. No fix is shown that it has not tried."""

import heapq
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from recipes.checks import faults_of
from recipes.checks.costs import COSTS, OTHER_DEVICES, cost_of_change, cost_of_result
from recipes.files.memo import from_memory
from recipes.spec.family import find_family
from recipes.spec.faults import Change, Fault, Fix, RecipeError
from recipes.spec.fixes import advice, any_of
from recipes.spec.options import Option
from recipes.spec.plan import Plan

MOST_TRIALS = 80
MOST_SHOWN = 3  # ways to mend one fault
# What each fault that is left is taken to cost. Being high, it keeps the search on a path that makes progress.
PER_FAULT = 10
LAST = "state-fits"  # what would fit can only be told of a plan with no other fault
AXES = ("tp", "pp", "vp", "cp", "ep", "etp")


class Trial(NamedTuple):
    plan: Plan | None  # None where the options did not resolve
    faults: Sequence[Fault]


class Mended(NamedTuple):
    faults: list[Fault]  # with the fixes that held
    change: Change | None  # that clears them all
    before: Plan | None  # the one that was refused


def mend(faults: Sequence[Fault], check: Callable[[Change], Trial], options: Mapping[str, Option]) -> Mended:
    """Try the fixes of a refusal. `check` judges what was refused, with a change.

    A fault that `check` does not find, such as one in the data, keeps its fix as it is, and no change clears it.
    """
    with from_memory():
        search = _Search(check, options)
        found = search.cheapest()
        tried = [search.with_tried_fix(each, found) if each in search.root.faults else each for each in faults]
        if not found or search.trial(found).faults or any(each not in search.root.faults for each in faults):
            found = None
        return Mended(tried, found, search.root.plan)


def with_tried_fixes(plan: Plan, faults: Sequence[Fault], replanned: Callable[[Plan, Change], Plan]) -> list[Fault]:
    """The faults of a plan that was made in Python, each with a fix that holds."""

    def check(change: Change) -> Trial:
        try:
            changed = replanned(plan, change) if change else plan
        except RecipeError as error:
            return Trial(None, error.faults)
        return Trial(changed, faults_of(changed, read_samples=False))

    return mend(faults, check, find_family(plan.family).options).faults


class _Search:
    def __init__(self, check: Callable[[Change], Trial], options: Mapping[str, Option]) -> None:
        self.check, self.options = check, options
        self.trials: dict[str, Trial] = {}
        self.root = self.trial({})
        self.settings = self.root.plan.settings if self.root.plan else {}
        # No option mends these, so the search mends the rest around them.
        self.standing = {each.rule for each in self.root.faults if not _fix_of(each).changes} - {LAST}

    def trial(self, change: Change) -> Trial:
        if (key := _key(change)) not in self.trials:
            self.trials[key] = self.check(change)
        return self.trials[key]

    def open_faults(self, change: Change) -> list[Fault]:
        faults = self.trial(change).faults
        return [each for each in faults if each.rule not in self.standing or _fix_of(each).changes]

    def cheapest(self) -> Change | None:
        """Best first. Each step takes a way to mend the first fault that is left."""
        order, seen = count(), {_key({})}
        queue: list[tuple[float, int, float, Change, bool]] = [(0, next(order), 0, {}, False)]
        while queue:
            _, _, cost, change, has_passed = heapq.heappop(queue)
            if has_passed:
                return self._trimmed(change)
            if len(self.trials) >= MOST_TRIALS and _key(change) not in self.trials:
                continue
            plan, left = self.trial(change).plan, self.open_faults(change)
            if not left:
                cost += self._cost_of_result(change)
                heapq.heappush(queue, (cost, next(order), cost, change, True))
                continue
            for price, step in self._steps(min(left, key=lambda each: each.rule == LAST), plan):
                if (key := _key(further := {**change, **step})) not in seen:
                    seen.add(key)
                    promise = cost + price + PER_FAULT * (len(left) - 1)
                    heapq.heappush(queue, (promise, next(order), cost + price, further, False))
        return None

    def _steps(self, fault: Fault, plan: Plan | None) -> Iterator[tuple[float, Change]]:
        """The rule's own ways, each with its cost. Then dearer ones, for the options that the fault names."""
        settings, ways = plan.settings if plan else {}, _fix_of(fault).changes
        yield from ((cost_of_change(way, plan), way) for way in ways)
        if not (plan and ways) or fault.rule == LAST:  # which has tried the others itself
            return
        flags = re.findall(r"--(?:no-)?([a-z0-9-]+)", fault.message)
        named = dict.fromkeys([*fault.options, *(each.replace("-", "_") for each in flags)])
        for name in filter(settings.__contains__, named):
            others: list[Any] = _powers_beside(settings[name]) if name in AXES and settings[name] > 1 else []
            if plan.was_given(name) and not self.options[name].path and COSTS.get(name, 0) <= OTHER_DEVICES:
                others.append(None)
            for value in others:
                yield cost_of_change({name: value}, plan) * (2.5 if value is None else 1.5), {name: value}

    def _trimmed(self, change: Change) -> Change:
        """The change without the parts that later ones made needless."""
        for name in list(change) if len(change) > 1 else []:
            rest = {key: value for key, value in change.items() if key != name}
            if not self.open_faults(rest) and self._cost_of_result(rest) <= self._cost_of_result(change):
                change = rest
        return change

    def _cost_of_result(self, change: Change) -> float:
        return cost_of_result(plan) if (plan := self.trial(change).plan) else 0

    def with_tried_fix(self, fault: Fault, found: Change | None) -> Fault:
        """The fault with the ways that clear it and bring no other, or else with its part of the change `found`."""
        fix = _fix_of(fault)
        if not fix.changes or fix.is_guess:
            return fault
        ways = sorted(fix.changes, key=lambda way: cost_of_change(way, self.root.plan))[:MOST_SHOWN]
        sound = [way for way in ways if self._clears(way, fault)]
        if found and not any(way.items() <= found.items() for way in sound):
            parts = ({name: value} for name, value in found.items())
            whole = [] if sound and len(self.root.faults) > 1 else [found]
            sound = [*next(([part] for part in parts if self._clears(part, fault)), whole), *sound][:MOST_SHOWN]
        if len(sound) == len(fix.changes) and all(way in fix.changes for way in sound):
            return fault
        if not sound:
            return replace(fault, fix=fix.advice or f"none was found; with {fix}, there are other faults")
        return replace(fault, fix=any_of(sound, self.settings) | fix.advice)

    def _clears(self, change: Change, fault: Fault) -> bool:
        """Whether the fault goes, and only those are left that the other rules had found."""
        others = [each.rule for each in self.root.faults if each != fault]
        left = self.trial(change).faults
        rules = [each.rule for each in left]
        return fault not in left and all(rules.count(rule) <= others.count(rule) for rule in rules)


def _fix_of(fault: Fault) -> Fix:
    return fault.fix if isinstance(fault.fix, Fix) else advice(fault.fix)


def _key(change: Change) -> str:
    return repr(sorted(change.items()))


def _powers_beside(size: int) -> list[int]:
    """The power of two below a size; and the one above, unless it is one itself."""
    below = 1 << (size - 1).bit_length() - 1
    return [below] if 2 * below == size else [below, 2 * below]
