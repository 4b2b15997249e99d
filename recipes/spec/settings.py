"""Option values while their defaults are filled in. Each feature's `imply_` functions work on these."""

from collections.abc import Mapping
from typing import Any

from recipes.spec.architecture import Architecture
from recipes.spec.options import Option
from recipes.spec.plan import GIVEN, IMPLIED

Implied = dict[str, tuple[Any, str]]  # by option, a value and the reason for it


class Settings(dict[str, Any]):
    """The value of each option, and where it came from."""

    architecture: Architecture  # known once the data's options are

    def __init__(
        self,
        options: Mapping[str, Option],
        defaults: Mapping[str, Any],
        given: Mapping[str, Any],
        found: Implied,
        is_tiny: bool,
    ) -> None:
        """`defaults` are the preset's. `found` is what files have implied, such as the data or an earlier run."""
        super().__init__({**defaults, **given})
        self.options, self.defaults, self.given, self.found, self.is_tiny = options, defaults, given, found, is_tiny
        self.origins = dict.fromkeys(given, GIVEN)

    def imply(self, name: str, value: object, reason: str) -> None:
        """Set an option, unless the user gave it."""
        if name not in self.given and self[name] != value:
            self[name] = value
            self.origins[name] = IMPLIED + reason
