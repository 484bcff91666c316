"""Spools a pipe to a temporary file, so that its capture can be read twice."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

from tcpforensics.capture.sources import InputStream
from tcpforensics.common.source import Source, get_source_size
from tcpforensics.errors import attribute_errors_to_tmpdir


class PipeSpool(io.RawIOBase):
    """Copies a pipe during the first pass, so that invalid input is rejected before EOF."""

    def __init__(self, pipe: InputStream, spool_file: IO[bytes]) -> None:
        self.name = pipe.name
        self._pipe: InputStream | None = pipe
        self._spool_file = spool_file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._pipe is None:
            data = self._spool_file.read(len(buffer))
            buffer[: len(data)] = data
            return len(data)
        byte_count = self._pipe.raw.readinto(buffer)
        remaining = buffer[:byte_count]
        with attribute_errors_to_tmpdir():
            while remaining:  # the file is unbuffered, so that no error is deferred to `close`
                remaining = remaining[self._spool_file.write(remaining) :]
        return byte_count

    def start_replay(self) -> None:
        self._pipe = None
        self._spool_file.seek(0)


@contextmanager
def spool_sources(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Yield `sources` with each pipe wrapped in a `PipeSpool`. Rewind them before each later pass."""
    with ExitStack() as stack:

        def create_spool(source: Source) -> PipeSpool:
            pipe = InputStream(source)
            stack.callback(pipe.close)
            with attribute_errors_to_tmpdir():
                return PipeSpool(pipe, stack.enter_context(TemporaryFile(buffering=0)))

        yield [create_spool(source) if get_source_size(source) is None else source for source in sources]


def rewind_sources(sources: Sequence[Source]) -> Sequence[Source]:
    for source in sources:
        if isinstance(source, PipeSpool):
            source.start_replay()
    return sources
