"""YAML with every value left as text, so that its option decides what `1e-4` or `no` means."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from recipes.files.text import DataError, EncodingError, read_text
from recipes.spec.faults import Fault, RecipeError, refusal

MOST_BYTES = 2**20
MOST_DEPTH = 8
MOST_VALUES = 10_000
NULLS = ("", "~", "null", "Null", "NULL")


def user_folder() -> str:
    """Where cluster profiles and the user's devices are."""
    return os.path.join(os.getenv("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "megarecipes")


def plain_key(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")


def read_yaml(path: Path, most_values: int = MOST_VALUES) -> dict[str, Any]:
    """Read YAML or JSON as nested dicts and lists of text and None. Raises RecipeError, also for a repeated key."""
    import yaml

    if path.suffix.lower() == ".toml":
        raise refusal("config", f"{path} is TOML, and a config file is YAML or JSON", "write `key: value` on each line")
    try:
        if (root := _json_root(text := read_text(path, MOST_BYTES))) is None:
            _check_size(text := _with_plain_spaces(text), path, most_values)
            root = yaml.compose(text, yaml.SafeLoader)
    except EncodingError as error:
        raise refusal("config", f"cannot read {error}", "save it as UTF-8") from None
    except DataError as error:
        raise refusal("config", f"cannot read {error}", "name a YAML file") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise refusal(
            "config", f"{path} is not valid YAML: {problem[:300]}", "write `key: value`, indented with spaces"
        ) from None
    if root is None:
        raise refusal("config", f"{path} holds no settings", "write `key: value` on each line, or leave the file out")
    if not isinstance(root, yaml.MappingNode):
        raise refusal("config", f"{path} is not a mapping of keys to values", "write `key: value` on each line")
    faults: list[Fault] = []
    content = _Reader(path, faults, most_values).read(root, depth=0)
    if faults:
        raise RecipeError(faults)
    return content


def _json_root(text: str) -> Any:
    """A JSON object as YAML's nodes, or None if the text is not one. YAML itself misreads JSON's escapes."""
    import yaml

    def node(value: Any) -> Any:
        if isinstance(value, yaml.Node):
            return value
        if isinstance(value, list):
            return yaml.SequenceNode("", list(map(node, value)))
        return (
            yaml.ScalarNode("", value, style='"') if isinstance(value, str) else yaml.ScalarNode("", json.dumps(value))
        )

    def mapping(pairs: list[tuple[str, Any]]) -> Any:
        return yaml.MappingNode("", [(node(key), node(value)) for key, value in pairs])

    with contextlib.suppress(ValueError, RecursionError):
        root = json.loads(text, object_pairs_hook=mapping, parse_int=str, parse_float=str)
        return root if isinstance(root, yaml.Node) else None
    return None


def _with_plain_spaces(text: str) -> str:
    """YAML indents with neither tabs nor the no-break spaces of text that was copied from a web page."""
    before_value = r"^[ \xa0]*(-|[\w.-]+:)?[ \xa0]*"
    return re.sub(before_value, lambda start: start[0].replace("\xa0", " "), text.expandtabs(), flags=re.MULTILINE)


def _too_large(path: Path, most_values: int) -> RecipeError:
    message = f"{path} has more than {MOST_DEPTH} levels or {most_values:,} values"
    return refusal("config", message, "keep only the settings in it")


def _check_size(text: str, path: Path, most_values: int) -> None:
    """Refuse text past the limits of depth and size. This comes before composing it, which recurses."""
    import yaml

    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MOST_DEPTH or count > most_values:
            raise _too_large(path, most_values)


class _Reader:
    def __init__(self, path: Path, faults: list[Fault], most_values: int) -> None:
        self.path, self.faults, self.most_values, self.count = path, faults, most_values, 0

    def read(self, node: Any, depth: int) -> Any:
        self.count += 1
        if depth > MOST_DEPTH or self.count > self.most_values:  # aliases can multiply a small file
            raise _too_large(self.path, self.most_values)
        if node.id == "scalar":
            return None if node.style is None and node.value in NULLS else node.value
        if node.id == "sequence":
            return [self.read(item, depth + 1) for item in node.value]
        mapping = {}
        for key, value in node.value:
            name = key.value if key.id == "scalar" else "(a list)"
            if name in mapping:
                line = f", line {key.start_mark.line + 1}" if key.start_mark else ""
                message = f"{self.path}{line}: {name} is given twice"
                self.faults.append(Fault("repeated", message, "keep one"))
            mapping[name] = self.read(value, depth + 1)
        return mapping
