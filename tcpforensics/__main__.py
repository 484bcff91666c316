"""Entry point of the `tcpforensics` script and of `python -m tcpforensics`."""

import gc
import os
import sys

from tcpforensics.common.installation import StaleExtensionError
lazy from tcpforensics.cli import main
lazy from tcpforensics.errors import exit_on_signals

GC_THRESHOLD = 100_000  # above the allocations of start-up, which the default threshold rescans


def run() -> None:
    gc.set_threshold(GC_THRESHOLD)
    try:
        with exit_on_signals():
            main(prog_name="tcpforensics")
    except StaleExtensionError as error:
        print(f"tcpforensics: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # skips the collection of every module's objects at exit


if __name__ == "__main__":
    if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]  # `python -m` prepends the working directory, which may contain untrusted files
    run()
