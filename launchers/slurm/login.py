"""Runs commands where Slurm is: on this machine, or on a login node through SSH."""

import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

SECONDS = 120
NOT_FOUND, UNREACHABLE = 127, 255


@dataclass(frozen=True)
class Login:
    host: str | None = None
    port: int | None = None
    identity: str | None = None

    @property
    def ssh(self) -> list[str]:
        command = ["ssh", "-o", "BatchMode=yes"]  # nothing may ask for a password in the middle of a run
        return (
            command + (["-p", str(self.port)] if self.port else []) + (["-i", self.identity] if self.identity else [])
        )

    def run(self, *command: str, stdin: str = "", seconds: int = SECONDS) -> subprocess.CompletedProcess[str]:
        return _run([*self.ssh, self.host, shlex.join(command)] if self.host else list(command), stdin, seconds)

    def push(self, local: Path, remote: str) -> subprocess.CompletedProcess[str]:
        made = self.run("mkdir", "-p", "--", remote)
        return made if made.returncode else self._rsync(f"{local}/", f"{self.host}:{remote}/")

    def pull(self, remote: str, local: Path) -> subprocess.CompletedProcess[str]:
        return self._rsync(f"{self.host}:{remote}/", f"{local}/")

    def _rsync(self, source: str, target: str) -> subprocess.CompletedProcess[str]:
        options = ["--recursive", "--times", "--protect-args", "--rsh", shlex.join(self.ssh)]
        options += [f"--exclude={name}" for name in ("__pycache__", "/checkpoints", "/compiled", "/exports", "/index")]
        options.append("--exclude=/encoded")
        return _run(["rsync", *options, source, target], "")


def _run(command: list[str], stdin: str, seconds: int = SECONDS) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="surrogateescape", timeout=seconds
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, NOT_FOUND, "", f"{command[0]} is not installed")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, UNREACHABLE, "", f"{command[0]} gave no answer in {seconds} s")


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    return "; ".join(line.strip() for line in done.stderr.splitlines() if line.strip())[-400:]
