"""Reads the `tcp.analysis` flags of a capture from tshark, through pyshark."""

import asyncio
import logging
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

lazy from pyshark import FileCapture
lazy from pyshark.capture.capture import TSharkCrashException

from tcpforensics.common.source import Progress
from tcpforensics.errors import InputError

FLAG_PREFIX = "tcp.analysis."
# Restricting the output to these subtrees makes parsing eight times as fast.
SELECTED_FIELDS = "frame tcp tcp.analysis tcp.analysis.flags _ws.expert"
PREFERENCES = {  # override the user's profile
    "tcp.analyze_sequence_numbers": "TRUE",
    "tcp.desegment_tcp_streams": "FALSE",  # reassembly affects no flag and uses memory
}


class Tshark:
    """A tshark installation. The constructor raises `InputError` if pyshark or tshark is missing."""

    def __init__(self) -> None:
        try:
            from pyshark import config
            from pyshark.tshark import tshark
        except ImportError:
            raise InputError("crosscheck needs pyshark: pip install '.[wireshark]'") from None
        # Ignore a config.ini in the working directory, which could select the executable or crash pyshark.
        config.fp_config_path = config.pyshark_config_path
        try:
            self.version = str(tshark.get_tshark_version())
        except tshark.TSharkNotFoundException:
            raise InputError("crosscheck needs tshark: install Wireshark, or `apt install tshark`") from None
        except tshark.TSharkVersionException, subprocess.CalledProcessError, OSError, IndexError, UnicodeError:
            raise InputError("tshark is installed, but `tshark -v` does not give its version") from None

    def read_flags(self, path: Path, frame_count: int, progress: Progress) -> dict[int, set[str]]:
        """Return the flag names, without `FLAG_PREFIX`, by frame number."""
        flags_by_frame: dict[int, set[str]] = {}

        def on_packet(packet: Any) -> None:
            frame, layers = int(packet.number), packet.get_multiple_layers("tcp")
            flags_by_frame[frame] = {name for layer in layers for name in _iter_analysis_flags(layer._all_fields)}
            progress(frame, frame_count)

        # pyshark kills tshark at exit, and asyncio then warns about the unknown exit status.
        logging.getLogger("asyncio").setLevel(logging.ERROR)
        # Given an event loop, pyshark does not use the child watcher that Python 3.14 removed.
        with closing(asyncio.new_event_loop()) as loop:
            capture = FileCapture(
                path,
                display_filter=f"tcp.analysis.flags || frame.number == {frame_count}",
                keep_packets=False,
                use_json=True,
                custom_parameters=["-j", SELECTED_FIELDS],
                override_prefs=PREFERENCES,
                eventloop=loop,
            )
            try:
                _run_capture(capture, on_packet)
            except TSharkCrashException as error:
                raise InputError(f"tshark failed: {' '.join(str(error).splitlines()[:2])}") from None
        if frame_count not in flags_by_frame:  # a crash can look like EOF
            raise InputError("tshark stopped before the end of the capture; try one connection, with --stream")
        return flags_by_frame


def _run_capture(capture: Any, on_packet: Callable[[Any], None]) -> None:
    """Call `on_packet` for each packet. Unlike `apply_on_packets`, terminate tshark on SIGINT, SIGTERM or SIGHUP."""
    task = capture.eventloop.create_task(capture.packets_from_tshark(on_packet))
    try:
        capture.eventloop.run_until_complete(task)
    finally:
        tasks = asyncio.all_tasks(capture.eventloop) | {task}
        task.cancel()
        capture.eventloop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        capture._running_processes.clear()  # after a crash, the destructor would wait on the closed loop


def _iter_analysis_flags(tree: object) -> Iterator[str]:
    if isinstance(tree, list):
        for subtree in tree:
            yield from _iter_analysis_flags(subtree)
    elif isinstance(tree, dict):
        for name, subtree in tree.items():
            if name.startswith(FLAG_PREFIX):
                yield name.removeprefix(FLAG_PREFIX)
            if not isinstance(subtree, str):
                yield from _iter_analysis_flags(subtree)
