"""What a user changes beyond a preset's settings: the model's dimensions, and code of their own."""

from dataclasses import dataclass
from pathlib import Path

from recipes.files.paths import absolute
from recipes.spec.options import option

COPIES = "custom"  # in a run folder


def _with_absolute_file(text: str) -> str:
    file, colon, function = text.strip().rpartition(":")
    return f"{absolute(file)}:{function}" if colon else text


@dataclass(frozen=True)
class Custom:
    arch: tuple[str, ...] = option(
        (),
        "change a field of the architecture, as text.layers=8; may be repeated",
        mapping=True,
        placeholder="FIELD=VALUE",
        full_size=True,
    )
    num_layers: int | None = option(None, "the model's layers", full_size=True, aliases=("-nlay", "--num_layers"))
    hidden_size: int | None = option(None, "the model's hidden size", full_size=True, aliases=("-hs", "--hidden_size"))
    customize: str | None = option(
        None,
        "call this function on every rank, with what `build()` returns",
        placeholder="FILE.py:FUNCTION",
        normalize=_with_absolute_file,
    )

    @property
    def file(self) -> Path:
        return Path(str(self.customize).rpartition(":")[0])

    @property
    def function(self) -> str:
        return str(self.customize).rpartition(":")[2]

    def copy_in(self, folder: Path) -> Path:
        """Where a run folder keeps the file, as it was submitted."""
        return folder / COPIES / self.file.name
