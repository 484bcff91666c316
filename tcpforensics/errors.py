"""The failures that end a run: invalid input, system errors and termination signals."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
lazy import signal
lazy from tempfile import gettempdir

STORAGE_ERRNOS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS})
SYSTEM_ERRNOS = STORAGE_ERRNOS | {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE}
TERMINATION_SIGNALS = ("SIGTERM", "SIGHUP")


class InputError(Exception):
    """An invalid file or option. The message is one line that names the cause."""


class SignalExit(SystemExit):
    """Raised by SIGTERM or SIGHUP. `code` is 128 plus the signal number."""


def describe_input_error(error: Exception) -> str:
    """Return the reason for `error`. Re-raise it if the system, not the input being read, caused it."""
    if isinstance(error, MemoryError | ImportError) or getattr(error, "errno", None) in SYSTEM_ERRNOS:
        raise error
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def attribute_errors_to_tmpdir() -> Iterator[None]:
    """Name the temporary directory in any storage error that the block raises."""
    try:
        yield
    except OSError as error:
        if error.errno in STORAGE_ERRNOS:
            error.filename = f"temporary directory {gettempdir()} (TMPDIR)"
        raise


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Raise `SignalExit` on SIGTERM or SIGHUP, so that cleanup runs. An ignored signal (nohup) stays ignored."""
    numbers = [n for n in signal.Signals if n.name in TERMINATION_SIGNALS and signal.getsignal(n) == signal.SIG_DFL]

    def set_handler(handler: signal._HANDLER) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def raise_exit(number: int, _: object) -> None:
        set_handler(lambda *_: None)  # a second signal must not interrupt the cleanup
        raise SignalExit(128 + number)

    set_handler(raise_exit)
    try:
        yield
    finally:
        set_handler(signal.SIG_DFL)
