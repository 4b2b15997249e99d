"""Whether plans that the checks accept run: seeded combinations of flags, on tiny models, on the emulated GPU.

`python benchmarks/accepted.py [FIRST_SEED [COUNT]]`. The tests run the first few seeds, uncompiled.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.gpu.combinations import combination
from tests.gpu.runs import Runs
from tests.real_data import write_all

COMPILED_SHARE = 0.15  # each of those takes about a minute


def main(first: int = 0, count: int = 200) -> int:
    failures = 0
    with tempfile.TemporaryDirectory() as home:
        real_data, runs = write_all(Path(home)), Runs(Path(home))
        drawn = {seed: combination(seed, real_data, COMPILED_SHARE) for seed in range(first, first + count)}
        # Plans for one kind of GPU share a fork server.
        for seed, (family, model, options) in sorted(drawn.items(), key=lambda item: item[1][2]["gpu"]):
            try:
                runs.train(family, model, **options)
            except AssertionError as error:
                failures += 1
                print(f"seed {seed} failed: {family} {model} {options}\n{error}\n", flush=True)
        runs.forks.close()
    print(f"{count - failures} of {count} accepted plans ran (emulated); the target is all")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
