"""`run --pty`: what it refuses, and what it says around the job's own screen."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from admitq.cli.foreground import Signalled
from admitq.cli.job_flags import JobFlags
from admitq.client import Client
from admitq.client.estimates import in_words
from admitq.client.terminal import Attachment, TerminalLostError
from admitq.events.errors import AdmitqError, InputError
from admitq.events.names import printable

_ASK_S = 2


def _leave(number: int, _: object) -> None:
    raise Signalled(number)


def _tell(message: str) -> None:
    """In raw mode a new line does not return to the margin by itself."""
    with suppress(OSError):
        end = "\r\n" if sys.stderr.isatty() else "\n"
        print(f"admitq: {printable(message)}", end=end, file=sys.stderr, flush=True)


def run_on_terminal(client: Client, command: list[str], flags: JobFlags, *, detach: bool) -> int:
    """Returns the exit code for this command."""
    unfit = {
        "--detach or --json": detach,
        "--array": flags.get("array") is not None,
        "--retries": flags["retries"],
        "--members": flags["members"] != 1,
        "--resumable": flags["resumable"],
    }
    if given := [flag for flag, is_given in unfit.items() if is_given]:
        raise InputError(
            f"--pty joins this terminal to one run of one program, so it cannot go with {given[0]}"
        )
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _leave)
    flags |= {"preemptible": False, "resumable": False}
    job = client.run(command, _on_terminal=True, **flags)
    attachment = Attachment(client._link, job, client._actor, _tell)
    try:
        code = attachment.run(_why_it_waits(client, job))
    except Signalled as signalled:
        _tell(f"job {job} is cancelled.")
        return 128 + signalled.number
    except TerminalLostError as error:
        _tell(f"job {job} is cancelled, since {error}. A terminal's program is never started again.")
        return 1
    if code:
        with suppress(AdmitqError):
            # Only the node's own remarks are kept, such as that the program was not found.
            for remark in b"".join(client.output(job)).decode(errors="replace").splitlines():
                _tell(remark.removeprefix("admitq: "))
            _tell(f"job {job} ended with code {code}. {client.why(job).message}")
    return code


def _why_it_waits(client: Client, job: str) -> Callable[[], None]:
    said, due = None, 0.0

    def report() -> None:
        nonlocal said, due
        if time.monotonic() >= due:
            with suppress(AdmitqError):
                if (found := client.why(job)).reason != said and found.state == "waiting":
                    said = found.reason
                    _tell(f"job {job} waits. {in_words(found)}")
            due = time.monotonic() + _ASK_S

    return report
