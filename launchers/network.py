"""The network that NCCL chose. NCCL falls back on TCP by itself, and tells only its log."""

import os
import re
from pathlib import Path

TCP = "Socket"  # NCCL's name for it
TCP_ADVICE = "use an image with InfiniBand's libraries or the site's NCCL plugin; `megarecipes doctor` tests it"


def log_the_choice() -> None:
    """Make NCCL log its start, and whatever else it has been asked to. Call this before its first collective."""
    if os.getenv("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT")
    elif (topics := os.getenv("NCCL_DEBUG_SUBSYS")) and not re.search(r"^\^|INIT|ALL", topics, re.IGNORECASE):
        os.environ["NCCL_DEBUG_SUBSYS"] += ",INIT"


def chosen_network(stdout: Path) -> str | None:
    """The network that this process's NCCL named last, such as IB or Socket. `stdout` is where its output goes."""
    import ctypes  # only here, to keep a dry run quick

    ctypes.CDLL(None).fflush(None)
    own = os.getenv("NCCL_DEBUG_FILE", "").replace("%h", os.uname().nodename.partition(".")[0])
    log = Path(own.replace("%p", str(os.getpid()))) if own and not own.startswith("/dev/") else stdout
    named = re.findall(r"NCCL INFO Using network (.+)", log.read_text(errors="replace") if log.is_file() else "")
    return named[-1].strip() if named else None
