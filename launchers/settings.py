"""The options of a launch, wherever it goes. They say where and how a plan runs, and are no part of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from launchers.credentials import SECRET_NAME, holds_a_secret, spells_out_a_secret
from recipes.spec.faults import Fault, shown
from recipes.spec.options import option


@dataclass(frozen=True)
class Launch:
    launcher: str = option("local", "where to run; any Slurm flag turns Slurm on", choices=("local", "slurm"))
    log_dir: str = option("runs", "where run folders go", path=True, aliases=("-l", "--log_dir"))
    label: str | None = option(None, "the run's name in reports; that of its folder when unset")
    env: tuple[str, ...] = option((), "NAME=VALUE for the workers; may be repeated")
    nemo_home: str | None = option(None, "the workers' NEMO_HOME", path=True, aliases=("-nh", "--nemo_home"))
    overlay: str | None = option(None, "a folder made by `megarecipes overlay`, for the workers' Python", path=True)
    skip_import_checkpoint: bool = option(
        False, "fetch no published model, and refuse one that is not cached", aliases=("--skip_import_checkpoint",)
    )
    skip_dataset_download: bool = option(
        False, "always holds, since no data is ever downloaded", aliases=("--skip_dataset_download",), negatable=False
    )

    @property
    def variables(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in self.env if re.match(r"[A-Za-z_]\w*=", item, re.ASCII))
        return {name: value for name, _, value in pairs} | ({"NEMO_HOME": self.nemo_home} if self.nemo_home else {})

    def faults(self) -> Iterator[Fault]:
        if self.overlay and ":" in self.overlay:
            yield Fault("overlay", "--overlay has a colon, which would split it on PYTHONPATH", "rename it")
        if self.label and holds_a_secret(self.label):
            yield Fault("secret", "--label holds what looks like a secret", "choose another")
        for item in self.env:
            name = item.partition("=")[0]
            if not re.match(r"[A-Za-z_]\w*=", item, re.ASCII):
                typed = "a secret" if spells_out_a_secret(name) else shown(name)
                yield Fault("env", f"--env takes NAME=VALUE, not {typed}", "--env NAME=VALUE")
            elif SECRET_NAME.search(name) or spells_out_a_secret(item):
                message = f"--env {name} looks like a secret, and would be written to the job's script"
                yield Fault("env", message, f"export {name} in the shell; the job inherits it")
