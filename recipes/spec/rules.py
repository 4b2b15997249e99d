"""A rule is a small function from a recipe to its findings. Its name and docstring are its entry in the docs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recipes.spec.faults import Fault, Findings, RecipeError

if TYPE_CHECKING:
    from recipes.spec.plan import Plan

Check = Callable[["Plan[Any, Any]"], Findings]


@dataclass(frozen=True)
class Rule:
    check: Check
    refuses: bool
    subject: type = object  # the kind of architecture or data that it holds for
    reads_files: bool = False
    reads_samples: bool = False  # those of --data, which can take long

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")

    def apply(self, plan: "Plan") -> list[Fault]:
        if not isinstance(plan.architecture, self.subject) and not isinstance(plan.data, self.subject):
            return []
        return [Fault.of(self.name, finding) for finding in self.check(plan)]


RULES: list[Rule] = []


def rule(check: Check) -> Check:
    RULES.append(Rule(check, refuses=True))
    return check


def rule_for(subject: type, reads_files: bool = False, reads_samples: bool = False) -> Callable[[Check], Check]:
    """Register a rule that holds only for plans whose architecture or data is a `subject`."""

    def register(check: Check) -> Check:
        reads = reads_files or reads_samples
        RULES.append(Rule(check, refuses=True, subject=subject, reads_files=reads, reads_samples=reads_samples))
        return check

    return register


def findings_of(read: Callable[[], object]) -> Findings:
    """Call `read`, and yield the faults that it raises."""
    try:
        read()
    except RecipeError as error:
        yield from ((fault.message, fault.fix) for fault in error.faults)


def warning(check: Check) -> Check:
    RULES.append(Rule(check, refuses=False))
    return check


def broken_rules(plan: "Plan", *skipped: str) -> set[str]:
    """The names of the rules that refuse a plan, of those that read no file."""
    rules = (each for each in RULES if each.refuses and not each.reads_files and each.name not in skipped)
    return {each.name for each in rules if each.apply(plan)}


def multiples_beside(value: int, step: int) -> list[int]:
    below = value // step * step
    return [multiple for multiple in (below, below + step) if multiple]


def divisors(value: int) -> list[int]:
    return [divisor for divisor in range(1, min(value, 1024) + 1) if value % divisor == 0]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
