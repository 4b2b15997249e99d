"""`python benchmarks [NAME ...]` runs the benchmarks in turn, and exits with 1 if any misses its target."""

import subprocess
import sys
from pathlib import Path

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in SCRIPTS]:
        print(f"there is no benchmark {unknown[0]}; choose from {', '.join(SCRIPTS)}", file=sys.stderr)
        return 2
    missed = []
    for name in names or SCRIPTS:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, SCRIPTS[name]]).returncode:
            missed.append(name)
    print(f"\nmissed: {', '.join(missed)}" if missed else "\nevery target holds")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
