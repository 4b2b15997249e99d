"""From a refused command line to one that passes."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launchers.credentials import spells_out_a_secret
from perf_scripts.planning.config import option_keys
from perf_scripts.planning.parser import SECRETS_TAKEN, parser_of
from perf_scripts.planning.verdict import Verdict, judge
from perf_scripts.planning.words import Typed, edited
from recipes.checks.mending import Mended, Trial, mend
from recipes.spec.family import Family
from recipes.spec.faults import Change, Fault, RecipeError
from recipes.spec.options import Option
from recipes.spec.plan import Plan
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
    parser, keys = parser_of(family.name), option_keys(family)
    words = parser.respelled(arguments)
    verdicts: list[Verdict] = []

    def option_of(typed: Typed) -> Option | None:
        if typed.flag == "--set" and typed.values:
            return keys.get(plain_key(typed.values[0].partition("=")[0]))
        return parser.by_flag.get(typed.flag)

    def changed(change: Change) -> list[str]:
        return parser.respelled(edited(words, change, option_of))

    def check(change: Change) -> Trial:
        try:
            verdict = judge(family, parser.command(changed(change)), is_trial=True)
        except RecipeError as error:
            return Trial(None, error.faults)
        verdicts.append(verdict)
        return Trial(verdict.rehearsed or verdict.recipe, verdict.faults)

    if any(word.partition("=")[0] in ("--ab", "--repeats", "--fresh") for word in words):
        return Advice(faults)  # the cells of a sweep are judged one by one
    mended = mend(faults, check, parser.options)
    if not (mended.change and mended.after and (plan := mended.after.plan)):
        return Advice(mended.faults)
    passing = changed(mended.change)
    if spells_out_a_secret(" ".join(passing)):
        return Advice(mended.faults)
    cluster = next(each.cluster for each in verdicts if plan is (each.rehearsed or each.recipe))
    unchecked = ["the samples of --data"] if _reads_anew(mended, plan) else []
    unchecked += ["the cluster"] if cluster and not parser.command(passing).dry_run else []
    return Advice(mended.faults, shlex.join(["megarecipes", family.name, *passing]), unchecked)


def _reads_anew(mended: Mended, plan: Plan) -> bool:
    """Whether the plan makes other samples of --data than the one that has read them."""
    read = mended.before.plan
    return bool(plan.data.path) and not (read and (read.data, read.architecture) == (plan.data, plan.architecture))
