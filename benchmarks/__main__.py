"""`python benchmarks [NAME ...]` runs the benchmarks in turn, and exits with 1 if any misses its target."""

import subprocess
import sys
from pathlib import Path

NOT_RUN = 3  # the exit status of a benchmark that needs a GPU, where there is none
SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in SCRIPTS]:
        print(f"there is no benchmark {unknown[0]}; choose from {', '.join(SCRIPTS)}", file=sys.stderr)
        return 2
    statuses = {}
    for name in names or SCRIPTS:
        print(f"\n## {name}\n", flush=True)
        statuses[name] = subprocess.run([sys.executable, SCRIPTS[name]]).returncode
    missed = [name for name, status in statuses.items() if status not in (0, NOT_RUN)]
    print(f"\nmissed: {', '.join(missed)}" if missed else "\nevery target that was measured holds")
    if left := [name for name, status in statuses.items() if status == NOT_RUN]:
        print(f"not run: {', '.join(left)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
