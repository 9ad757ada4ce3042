"""Brings a launcher up with progress on the terminal, and always takes it down."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console

from triptych.runners.errors import SetupError
from triptych.services.cli.connection import cluster_status
from triptych.services.heap import long_lived

if TYPE_CHECKING:
    from triptych.services.launcher import Launcher

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class Interrupted(BaseException):
    """Not an Exception, so that no library takes it for a failure to retry."""


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    _on_signals(signal.SIG_IGN)
    raise Interrupted


@contextlib.contextmanager
def running(launcher: "Launcher", gateway: str | None) -> Iterator[None]:
    """Enters once every replica is up and the gateway at that address, if any, is ready.

    A signal ends the block quietly, after draining.
    """
    ready = False
    try:
        with long_lived():
            _start(launcher, gateway)
        ready = True
        with contextlib.suppress(Interrupted):
            yield
    except Interrupted:
        raise SystemExit(130) from None
    finally:
        _on_signals(signal.SIG_IGN)  # Draining is bounded, and half a clean-up leaves processes.
        if ready:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                console.print("Stopping; running requests may finish.")
        launcher.stop(drain=ready)


def _start(launcher: "Launcher", gateway: str | None) -> None:
    began = time.monotonic()
    with console.status("Starting", refresh_per_second=4) as spinner:
        # A signal is only noted during the launch, which must not be left half done.
        noted: list[object] = []
        _on_signals(lambda number, _: noted.append(number))
        launcher.start()
        _on_signals(_interrupt)  # Again, since Ray installs handlers of its own.
        if noted:
            _interrupt()
        waiting = launcher.pending()
        while waiting:
            spinner.update(f"Loading {', '.join(waiting)}")
            time.sleep(0.3)
            before, waiting = waiting, launcher.pending()
            for pool in before:
                if pool not in waiting:
                    console.print(f"  {pool} is up ({time.monotonic() - began:.0f} s)")
        while gateway and not _is_ready(gateway):
            spinner.update("Waiting for the gateway to reach every pool")
            time.sleep(0.1)


def _is_ready(gateway: str) -> bool:
    with contextlib.suppress(SetupError):
        return cluster_status(gateway).ready
    return False
