"""Telling a secret from other text, so that none is written to a script or a run folder."""

import os
import re

# Not TOKENIZERS_PARALLELISM, NCCL_IB_PKEY, a bypass, a compiler's passes, an author, or the shell's PWD.
SECRET_NAME = re.compile(
    r"TOKEN(?!IZER|S)|(?<!_P)KEY|SECRET|(?<!BY)(?<!COM)PASS(?!ES|THROUGH)|CREDENTIAL|AUTH(?!OR(?!IZ))|BEARER|COOKIE|JWT"
    r"|_(PWD?|PAT|DSN|CREDS?)(?![A-Z])",
    re.IGNORECASE,
)
SHORTEST = 12  # a shorter value of a secret's variable may well stand in ordinary text
# Hugging Face, W&B, GitHub, GitLab, NGC, OpenAI's and its likes, AWS; then a password in a URL, and a private key.
KNOWN_FORMS = re.compile(
    r"(?<![A-Za-z0-9])((hf_|gh[pousr]_)[A-Za-z0-9]{16}|(wandb_v1_|github_pat_|glpat-|nvapi-|sk-(proj|ant)-)[\w-]{16}"
    r"|sk-[A-Za-z0-9]{32}|A[KS]IA[A-Z0-9]{16})|://[^/\s:@]*:[^/\s@$]+@|BEGIN [A-Z ]*PRIVATE KEY"
)
# A value that is typed out, and is no variable, command or path. A W&B key can only be told from a commit so.
LITERAL = r"""['"]?[^\s'"$`/~.<;&|-][^\s'"$`;]{7}"""
ASSIGNED = re.compile(rf"([A-Za-z_][\w-]*)={LITERAL}")
PASSED = re.compile(
    rf"(--(token|password|api-?key)|wandb login( --\S+)*|Bearer) +{LITERAL}|(?i:wandb).*\b[0-9a-f]{{40}}\b"
)


def holds_a_secret(text: str) -> bool:
    """Whether text has a token of a known form, or the value of one of this process's secret variables."""
    exported = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
    own = (value for value in exported if len(value) >= SHORTEST and not value.startswith("/"))
    return bool(KNOWN_FORMS.search(text)) or any(value in text for value in own)


def spells_out_a_secret(commands: str) -> bool:
    """As `holds_a_secret`, for shell commands. There, what a value is given to tells as well."""
    assigns = any(SECRET_NAME.search(name) for name in ASSIGNED.findall(commands))
    return assigns or bool(PASSED.search(commands)) or holds_a_secret(commands)
