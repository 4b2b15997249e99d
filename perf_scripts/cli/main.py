"""The entry points. They import the rest themselves, since importing is most of the time that a verdict takes."""

import gc
import os
import signal
import sys


def console(*command: str) -> None:
    """The entry point of `megarecipes`, and with a family's name, of its script."""
    # What is imported lives to the end, so the collector need not look through it, now or on exit.
    gc.disable()
    from perf_scripts.cli.dispatch import dispatch
    from perf_scripts.planning.parser import SECRETS_TAKEN, take_secrets

    gc.freeze()
    gc.enable()
    arguments, secrets = take_secrets(sys.argv[1:])
    if secrets:
        # Any user of the machine can read a process's arguments, so start again without them.
        interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, interpreter + arguments, os.environ | secrets | {SECRETS_TAKEN: " ".join(secrets)})
    # As Ctrl-C does, these unwind the command, which removes the drafts of its files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        status = dispatch([*command, *arguments])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `megarecipes report runs | head`
        os._exit(128 + signal.SIGPIPE)
    sys.exit(status)


def main(typed: list[str]) -> int:
    """Run a command line in this process, and return its exit status."""
    from perf_scripts.cli.dispatch import dispatch

    return dispatch(typed)
