"""No secret reaches a script, a run folder or a message."""

import pytest

from launchers.environment import describe
from tests.helpers import call, dry_run

TOKEN, HEX = "hf_" + "aB3" * 11, "0123456789" * 4


@pytest.mark.parametrize(
    ("flag", "value", "secret"),
    [
        ("--env", f"AUTH={TOKEN}", TOKEN),
        ("--env", TOKEN, TOKEN),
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
    assert {"TORCH_NOTE", "TORCH_OTHER"} & set(describe()["variables"]) == {"TORCH_OTHER"}
