"""What a user changes beyond a preset's settings: the model's dimensions, and code of their own."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.files.paths import absolute
from recipes.spec.faults import Findings, did_you_mean, shown
from recipes.spec.options import option
from recipes.spec.rules import rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan

COPIES = "custom"  # in a run folder


def _with_absolute_file(text: str) -> str:
    file, colon, function = text.strip().rpartition(":")
    return f"{absolute(file)}:{function}" if colon else text


@dataclass(frozen=True)
class Custom:
    affects = "nothing"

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


MOST_BYTES = 2**20


@rule
def customize(plan: "Plan") -> Findings:
    """The file of --customize compiles, imports nothing from beside it, and has a function of one argument."""
    if not plan.custom.customize:
        return
    file, name = plan.custom.file, plan.custom.function
    if not (name.isidentifier() and file.name):
        yield f"--customize {shown(plan.custom.customize)} names no function", "--customize FILE.py:function"
        return
    if not os.path.isfile(file) or not os.access(file, os.R_OK) or file.stat().st_size > MOST_BYTES:
        yield f"{file} is not a readable file of at most 1 MiB", "correct the path in --customize"
        return
    try:
        module = ast.parse(file.read_bytes(), file)
        compile(module, file, "exec")  # some errors, such as a stray `return`, are not the parser's
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        where = f", line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else f": {error!r}"
        yield f"{file}{where}", "correct it"
        return
    defined = dict(_definitions(module))
    if name not in defined and "*" not in defined:
        yield f"{file} defines no {name}", did_you_mean(name, defined, f"add `def {name}(build):`")
    elif not _takes_one_argument(defined.get(name)):
        yield f"{name} in {file} cannot be called with one argument", f"write it as `def {name}(build):`"
    for imported in dict.fromkeys(_imports(module)):
        if imported.startswith(".") or (imported != file.stem and os.path.isfile(file.with_name(f"{imported}.py"))):
            message = f"{file.name} imports {imported} from beside it, and only the file itself goes with the job"
            yield message, "move that code into the file, or into an installed package"


def _definitions(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The names that are bound outside functions and classes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield child.name, child
        elif isinstance(child, ast.alias):
            yield child.asname or child.name, child
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, child
        else:
            yield from _definitions(child)


def _takes_one_argument(definition: ast.AST | None) -> bool:
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return not isinstance(definition, ast.AsyncFunctionDef)  # only running the file would tell
    arguments = definition.args
    count = len(arguments.posonlyargs + arguments.args)
    return bool(count or arguments.vararg) and count - len(arguments.defaults) <= 1 and all(arguments.kw_defaults)


def _imports(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "").partition(".")[0]
