"""Reading a plan's files on the cluster, for a launch through SSH. Our code goes there, and no data comes back."""

import ast
import base64
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import recipes
from launchers.slurm.cluster import Cluster
from launchers.slurm.login import UNREACHABLE, complaint
from recipes.files.memo import recall
from recipes.spec.faults import Fault

SECONDS = 3600  # to read a large data set
NO_PYTHON, MARK = 99, "megarecipes read: "
FIND_PYTHON = f"""boot=$1; shift
for python; do "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null </dev/null && exec "$python" -c "$boot"; done
exit {NO_PYTHON}"""  # noqa: E501
BOOT = f"""import base64, io, json, sys, tempfile, zipfile
request = json.load(sys.stdin)
with tempfile.TemporaryDirectory() as code:
    zipfile.ZipFile(io.BytesIO(base64.b64decode(request.pop("code")))).extractall(code)
    sys.path[:1] = [code, *request.pop("path")]
    from recipes.api.requests import what_files_say
    print({MARK!r} + ascii(what_files_say(**request)))
"""
PYTHONS = ("python3", "python", "python3.13", "python3.12", "python3.11")


class NotRead(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def read_there(
    cluster: Cluster, family: str, model: str | None, options: Mapping[str, Any], overlay: str | None
) -> list[Fault]:
    """Have the login node resolve the plan, and remember what its files said. Returns their faults, or raises NotRead.

    The plan is then resolved here under `from_memory`.
    """
    request = {
        "family": family,
        "model": model,
        "options": options,
        "code": _code(),
        "path": [overlay] if overlay else [],
    }
    pythons = [*filter(None, [cluster.python]), *PYTHONS]
    done = cluster.login.run("sh", "-c", FIND_PYTHON, "sh", BOOT, *pythons, stdin=json.dumps(request), seconds=SECONDS)
    if MARK not in done.stdout:
        raise NotRead(_why_not(cluster, done.returncode, complaint(done)))
    memory, faults = ast.literal_eval(done.stdout.rpartition(MARK)[2])
    recall(memory)
    return [Fault(rule, f"on {cluster.host}, {message}", fix) for rule, message, fix in faults]


def _why_not(cluster: Cluster, status: int, said: str) -> Fault:
    if status == UNREACHABLE:
        fix = (
            f"make `ssh {cluster.host}` work without a prompt: accept its host key, and give --identity or use an agent"
        )
        return Fault("ssh", f"cannot log in to {cluster.host}, to read the plan's files: {said}", fix)
    why = "it has no Python 3.11 or newer" if status == NO_PYTHON else said
    fix = "name a Python there with --python, or put one on the PATH of its SSH sessions; or launch from there"
    return Fault("remote-files", f"cannot read the plan's files on {cluster.host}: {why}", fix)


def _code() -> str:
    root = Path(recipes.__file__).parent
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in (*root.rglob("*.py"), *root.rglob("*.json")):
            archive.write(path, path.relative_to(root.parent))
    return base64.b64encode(packed.getvalue()).decode()
