"""The JSON objects that runs store, read so that a damaged one is named."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any

from recipes.spec.faults import refusal, shown

Kinds = Mapping[str, type | UnionType]


def read_object(path: Path, kinds: Kinds, rule: str, fix: str, version: int | None = None) -> dict[str, Any]:
    """Raises RecipeError unless the file has this version, and a value of the given type under each key."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise refusal(rule, f"cannot read {path}: {getattr(error, 'strerror', error)}", fix) from None
    if not isinstance(content, dict) or (version and "version" not in content):
        raise refusal(rule, f"cannot read {path}: it is no object{' with a version' if version else ''}", fix)
    if version and content["version"] != version:
        message = f"{path} has version {shown(content['version'])}, and this release reads version {version}"
        raise refusal(rule, message, "upgrade megarecipes")
    if odd := [key for key, kind in kinds.items() if key not in content or not isinstance(content[key], kind)]:
        raise refusal(rule, f"{path} is not whole: it has no usable {', '.join(odd)}", fix)
    return content
