"""How a process takes Ctrl-C and SIGTERM.

A second Ctrl-C is a person who will not wait. A second SIGTERM is only the first one again: Slurm signals every
process of a job, and a wrapper script forwards its own. What will not wait sends SIGKILL.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def interrupt_on_sigterm() -> None:
    """Have the first SIGTERM stop this process as cleanly as Ctrl-C does, and later ones leave it to do so."""

    def interrupt(*received: object) -> None:
        signal.signal(signal.SIGTERM, lambda *received: None)  # child processes would inherit SIG_IGN
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Let the block finish in spite of one Ctrl-C and any number of SIGTERMs.

    A SIGTERM then goes to its usual handler. If that only interrupts, there is nothing left to interrupt.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    on_sigint = signal.getsignal(signal.SIGINT)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    sigterms = []
    if callable(on_sigint):
        signal.signal(signal.SIGINT, lambda *received: signal.signal(signal.SIGINT, on_sigint))
    if on_sigterm is not None:  # a handler that was set outside Python could not be put back
        signal.signal(signal.SIGTERM, lambda number, frame: sigterms.append(number))
    try:
        yield
    finally:
        if callable(on_sigint):
            signal.signal(signal.SIGINT, on_sigint)
        if on_sigterm is not None:
            with suppress(KeyboardInterrupt):
                signal.signal(signal.SIGTERM, on_sigterm)
                if sigterms:
                    signal.raise_signal(signal.SIGTERM)
