"""No secret reaches a script, a run folder or a message, and no copy of private data can be read by others."""

import os
from pathlib import Path

import pytest

from launchers.environment import describe
from tests.helpers import call, dry_run
from tests.inputs import write_pair

TOKEN, HEX = "hf_" + "aB3" * 11, "0123456789" * 4


@pytest.mark.parametrize(
    ("flag", "value", "secret"),
    [
        ("--env", f"AUTH={TOKEN}", TOKEN),
        ("--env", TOKEN, TOKEN),
        *[("--env", f"{name}=hunter22", "hunter22") for name in ("PGPASS", "NCCL_X_AUTH", "MYSQL_PWD", "GITHUB_PAT")],
        ("--env", f"WANDB_LOGIN={HEX}", HEX),
        ("--env", "PLAIN=what the shell has", "what the shell has"),
        ("--env", "INDEX=https://me:hunter22@example.org/simple", "hunter22"),
        ("--setup", f"module load cuda; export HF_TOKEN={TOKEN}", TOKEN),
        ("--setup", "export MY_PASSWORD='correct-horse'", "correct-horse"),
        ("--setup", f"wandb login --relogin {HEX}", HEX),
        ("--setup", "hf auth login --token abcdefghij", "abcdefghij"),
        ("--sbatch", f"comment={TOKEN}", TOKEN),
        ("--label", TOKEN, TOKEN),
    ],
)
def test_a_secret_is_refused_and_not_repeated(monkeypatch, flag, value, secret):
    monkeypatch.setenv("SERVICE_TOKEN", "what the shell has")
    outcome = dry_run("flux -p P", flag, value)
    assert outcome.status == 2 and secret not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--env", f"COMMIT={HEX}"),
        ("--env", "NCCL_IB_PKEY=0x7fff0001"),
        *[("--env", f"{name}=1") for name in ("GIT_AUTHOR_NAME", "PROXY_BYPASS", "TORCH_PASSES", "LD_LIBRARY_PATH")],
        ("--env", "DATA=https://example.org:8443/hf_datasets_of_the_team"),
        ("--setup", 'export HF_TOKEN="$(cat ~/.token)" WANDB_API_KEY=$MINE'),
        ("--setup", 'export HF_TOKEN_PATH=/home/me/token; hf auth login --token "$HF_TOKEN"'),
        ("--setup", "export TOKENIZERS_PARALLELISM=false; source /opt/task-queue/env.sh"),
    ],
)
def test_ordinary_settings_pass(flag, value):
    assert dry_run("flux -p P", flag, value).rules == []


def test_a_sweep_names_no_cell_after_a_secret():
    outcome = call("sweep", "flux", "-p", "P", "--vary", f"setup=true,echo {TOKEN}", "--dry-run", "--json")
    assert outcome.rules == ["secret"] and TOKEN not in outcome.stdout + outcome.stderr


def test_an_inherited_variable_that_holds_one_is_not_recorded(monkeypatch):
    monkeypatch.setenv("TORCH_NOTE", TOKEN)
    monkeypatch.setenv("TORCH_OTHER", "kept")
    monkeypatch.setenv("NCCL_X_AUTH", "hunter22")
    assert {"TORCH_NOTE", "NCCL_X_AUTH", "TORCH_OTHER"} & set(describe()["variables"]) == {"TORCH_OTHER"}


def test_copies_of_the_data_are_for_their_owner_alone(tmp_path):
    """UTF-16 text is copied into the index. Pixels are copied to the contact sheet."""
    (chats := tmp_path / "chats.jsonl").write_text('{"text": "a private matter"}\n', "utf-16")
    write_pair(tmp_path / "photos" / "a.png")
    write_only = ["--gpu", "cpu", "--launcher", "slurm", "--write-only", "--log-dir", tmp_path / "runs", "--json"]
    assert call("llm", "--data", chats, *write_only).status == 0
    sheet = call("flux", "--data", tmp_path / "photos", "--show-samples", 1, *write_only).json["contact_sheet"]
    written = [*(tmp_path / "runs").rglob("*"), *Path(os.environ["XDG_CACHE_HOME"], "megarecipes").rglob("*")]
    copies = [path for path in written if path.is_file() and b"a private matter" in path.read_bytes()]
    assert len(copies) == 2 and [path.stat().st_mode & 0o077 for path in (*copies, Path(sheet))] == [0, 0, 0]
