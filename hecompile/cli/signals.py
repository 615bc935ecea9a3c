"""Ending a command on a signal by unwinding, which unlike dying removes half-written files."""

import os
import signal
import sys
import threading
from typing import Any

_SIGNAL_STATUS = 128
_SECONDS_TO_RESEND = 0.02


def termination_signals() -> list[signal.Signals]:
    """SIGTERM and, unless `nohup` has had it ignored, the SIGHUP of a terminal that closes."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def unwind_on_signals() -> None:
    """Have each termination signal raise `SystemExit`, as Ctrl-C raises `KeyboardInterrupt`."""
    numbers, report = termination_signals(), sys.unraisablehook
    for number in numbers:
        signal.signal(number, lambda number, frame: sys.exit(_SIGNAL_STATUS + number))
    by_status: dict[object, int] = {_SIGNAL_STATUS + number: number for number in numbers}

    def resend(unraisable: Any) -> None:
        """Python drops an exception raised in a finalizer or a C callback, as when kernels load."""
        error = unraisable.exc_value
        number = by_status.get(error.code) if isinstance(error, SystemExit) else None
        if number or isinstance(error, KeyboardInterrupt):
            arguments = [os.getpid(), number or signal.SIGINT]
            threading.Timer(_SECONDS_TO_RESEND, os.kill, arguments).start()
        else:
            report(unraisable)

    sys.unraisablehook = resend
