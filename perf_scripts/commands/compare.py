"""say whether B is faster than A, and gate on it"""

from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import Parser
from perf_scripts.results.comparison import Side, compare
from perf_scripts.results.runs import Run, find_runs
from recipes.spec.faults import refusal, shown


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser("compare", __doc__)
    parser.epilog = "Exit status: 0 compared, 1 B is over the threshold, 2 refused."
    parser.add_argument("a", metavar="A", help="the baseline: a run folder, or a folder of repeats of one plan")
    parser.add_argument("b", metavar="B", help="the candidate, likewise")
    parser.add_argument("--threshold", metavar="PERCENT", help="fail if B's time, memory or loss is worse by more")
    parser.add_argument(
        "--noise", metavar="PERCENT", help="between runs, where each side has one; 2 on GPUs, 10 on CPU"
    )
    parsed = parser.parse_args(arguments)
    threshold, noise = _share("--threshold", parsed.threshold), _share("--noise", parsed.noise)
    a, b = find_runs([parsed.a]), find_runs([parsed.b])
    found = compare(Side.of(_name(parsed.a, a), a), Side.of(_name(parsed.b, b), b), noise)
    report |= found.as_json()
    print(found)
    if threshold is None:
        return
    report["regressions"] = worse = found.regressions(threshold)
    if worse:
        report["state"] = "regressed"
        print(f"gate: failed; {' and '.join(worse)} changed by more than {100 * threshold:g}%")
    else:
        doubt = ", but the interval reaches past it; more repeats would narrow it"
        print(f"gate: passed at {100 * threshold:g}%{doubt if found.ratio.high > 1 + threshold else ''}")


def _name(path: str, runs: list[Run]) -> str:
    groups = {run.group for run in runs}
    return groups.pop() if len(groups) == 1 else str(Path(path))


def _share(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if 0 <= (percent := float(text.strip().removesuffix("%"))) <= 1000:
            return percent / 100
    except ValueError:
        pass
    raise refusal("value", f"{flag} takes a percentage from 0 to 1,000, not {shown(text)}", f"{flag} 5")
