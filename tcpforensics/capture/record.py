# cython: language_level=3
"""One undecoded frame, as passed from the reader to the writer."""

from collections.abc import Sequence

from tcpforensics.capture.capture_statistics import InterfaceDescription
from tcpforensics.common.native import Native


class FrameRecord(Native):
    time: int  # nanoseconds since the epoch
    original_length: int
    data: bytes
    link_type: int  # if negative, the negated type of a non-packet pcapng block that has a frame number
    interface: int
    is_big_endian: bool  # its file's byte order, which some link headers follow
    comments: tuple[str, ...]
    descriptions: Sequence[InterfaceDescription]  # the section's interfaces; one object shared by its records

    def __init__(self, time: int, original_length: int, data: bytes, link_type: int, interface: int = 0) -> None:
        self.time, self.original_length, self.data = time, original_length, data
        self.link_type, self.interface = link_type, interface
        self.comments = self.descriptions = ()
