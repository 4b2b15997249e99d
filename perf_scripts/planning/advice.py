"""From a refused command line to one that passes."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from launchers.credentials import spells_out_a_secret
from perf_scripts.planning.config import option_keys
from perf_scripts.planning.parser import SECRETS_TAKEN, Command, parser_of
from perf_scripts.planning.verdict import Verdict, judge
from perf_scripts.planning.words import Typed, edited
from recipes.checks.fix_search import Trial, mend
from recipes.files.memo import from_memory
from recipes.spec.family import Family
from recipes.spec.faults import Change, Fault, RecipeError
from recipes.spec.options import Option
from recipes.spec.plan import GIVEN, Plan
from recipes.spec.yaml import plain_key


@dataclass(frozen=True)
class Advice:
    faults: Sequence[Fault]
    command: str | None = None
    unchecked: Sequence[str] = ()  # what was not looked at again for the command

    def as_json(self) -> dict[str, Any]:
        faults = [fault.as_json() for fault in self.faults]
        return {"faults": faults, "command": self.command, "command_unchecked": list(self.unchecked)}

    def __str__(self) -> str:
        text = str(RecipeError(self.faults))
        if not self.command:
            return text
        but = f" (not tried on {' or '.join(self.unchecked)})" if self.unchecked else ""
        secrets = " and ".join(os.getenv(SECRETS_TAKEN, "").split())
        return f"{text}\n\nthis passes the checks{but}{secrets and f'; export {secrets} first'}:\n  {self.command}"


def advise(family: Family, arguments: Sequence[str], faults: Sequence[Fault]) -> Advice:
    """Try the fixes of these faults. Each trial is a whole command line, parsed and judged as the user's was."""
    line = _Line(family, arguments)
    if any(word.partition("=")[0] in ("--ab", "--repeats", "--fresh") for word in line.words):
        return Advice(faults)  # the cells of a sweep are judged one by one
    mended = mend(faults, line.trial, line.parser.options)
    if mended.change and (passing := line.passing(mended.change, mended.before)):
        return Advice(mended.faults, *passing)
    return Advice(mended.faults)


class _Line:
    """A command line, to be tried with changes."""

    def __init__(self, family: Family, arguments: Sequence[str]) -> None:
        self.family, self.parser = family, parser_of(family.name)
        self.words = self.parser.respelled(arguments)
        self.judged: dict[tuple[str, ...], tuple[Command, Verdict]] = {}

    def trial(self, change: Change) -> Trial:
        """An option that is unset is so in the user's files too, as if they had edited those."""
        unset = [name for name, value in change.items() if value is None and name in self.parser.options]
        try:
            _, verdict = self._judged(self._changed(change), unset)
        except RecipeError as error:
            return Trial(None, error.faults)
        return Trial(verdict.rehearsed or verdict.recipe, verdict.faults)

    def passing(self, change: Change, refused: Plan | None) -> tuple[str, list[str]] | None:
        """The changed line and what it was not tried on, if it passes with the user's files as they are."""
        # No flag unsets what a file gives, but one can turn a switch the other way.
        settings = refused.settings if refused else {}
        in_files = [name for name in settings if refused and refused.origin(name).startswith(f"{GIVEN} in ")]
        turned = {name: not settings[name] for name in in_files if isinstance(settings[name], bool)}
        words = self._changed({name: turned.get(name) if value is None else value for name, value in change.items()})
        with from_memory():
            command, verdict = self._judged(words, [])
        if verdict.faults or spells_out_a_secret(" ".join(words)):
            return None
        plan = verdict.rehearsed or verdict.recipe
        has_same_samples = refused and (refused.data, refused.architecture) == (plan.data, plan.architecture)
        unchecked = ["the samples of --data"] if plan.data.path and not has_same_samples else []
        unchecked += ["the cluster"] if verdict.cluster and not command.dry_run else []
        return shlex.join(["megarecipes", self.family.name, *words]), unchecked

    def _judged(self, words: list[str], unset: list[str]) -> tuple[Command, Verdict]:
        if (key := (*words, "", *unset)) not in self.judged:
            command = self.parser.command(words)
            command = replace(command, values=dict.fromkeys(unset) | command.values)
            self.judged[key] = command, judge(self.family, command, is_trial=True)
        return self.judged[key]

    def _changed(self, change: Change) -> list[str]:
        return self.parser.respelled(edited(self.words, change, self._option_of))

    def _option_of(self, typed: Typed) -> Option | None:
        if typed.flag == "--set" and typed.values:
            return option_keys(self.family).get(plain_key(typed.values[0].partition("=")[0]))
        return self.parser.by_flag.get(typed.flag)
