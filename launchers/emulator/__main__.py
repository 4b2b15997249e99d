"""`python -m launchers.emulator [FLAGS] COMMAND...` runs a command on emulated GPUs. It is a tool for developers."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from launchers.emulator.build import library
from launchers.emulator.machine import Machine
from recipes.spec.devices import devices
from recipes.spec.faults import RecipeError


def main() -> int:
    parser = argparse.ArgumentParser("python -m launchers.emulator", description="Run a command on emulated GPUs.")
    parser.add_argument("--gpu", default=Machine.gpu, choices=devices(), type=str.lower, metavar="TYPE")
    parser.add_argument("--num-gpus", default=Machine.num_gpus, type=int, choices=range(1, 65), metavar="N")
    parser.add_argument("--values", action="store_true", help="compute true results, for a small uncompiled model")
    parser.add_argument("--alone", action="store_true", help="stand in for all ranks but the one in $RANK")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    settings = vars(parser.parse_args())
    if not (command := settings.pop("command")):
        parser.error("name a command")
    try:
        with TemporaryDirectory(prefix="emulator-") as messages:
            return subprocess.call(command, env=Machine(**settings).variables(library(), Path(messages)))
    except (RecipeError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
