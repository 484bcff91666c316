"""Identifies a file that is neither pcap nor pcapng, and builds an error message with the remedy."""

import os
lazy import shlex

from tcpforensics.capture.sources import InputStream
from tcpforensics.errors import InputError

UNSUPPORTED_CAPTURE_FORMATS = {
    b"snoop\0\0\0": "a snoop",
    b"GMBU": "a Network Monitor",
    b"RTSS": "a Network Monitor",
    b"\x7fver": "an OmniPeek",
    b"XCP\0": "a NetXRay or Windows Sniffer",
    b"TRSNIFF data": "a Sniffer",
    b"iptrace ": "an AIX iptrace",
    b"TR\0d\0\0\0\x80": "an HP-UX nettl",
    b"ObserverPktBuffer": "an Observer",
}
UTF16_MESSAGE = "UTF-16 text, as PowerShell's `>` writes it; save the capture itself with `-w FILE`"
NON_CAPTURE_FORMATS = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive; unpack it first",
    b"Rar!": "a RAR archive; unpack it first",
    b"\x04\x22\x4d\x18": "LZ4-compressed; unpack it first with `lz4 -d`",
    b"\x1f\x8b": "compressed twice; unpack it first",
    b"\xff\xfe": UTF16_MESSAGE,
    b"\xfe\xff": UTF16_MESSAGE,
    b"tcpdump: ": "tcpdump's messages, saved along with it; leave out `2>&1` and `ssh -t`",
    b"version https://git-lfs": "a Git LFS pointer; fetch the capture with `git lfs pull`",
}
TAR_MAGIC_OFFSET = 257
HEADER_BYTES = 512


def format_editcap_command(path: str | None) -> str:
    if path is None or not path.isprintable():
        path = "FILE"
    elif path.startswith("-"):
        path = os.path.join(os.curdir, path)
    return shlex.join(["editcap", "-F", "pcapng", path, f"{path}.pcapng"])


def describe_format(header: bytes, path: str | None) -> str:
    if not header:
        return "the file is empty" if path else "there is no data"
    for magic, description in UNSUPPORTED_CAPTURE_FORMATS.items():
        if header.startswith(magic):
            return f"{description} capture; convert it with: {format_editcap_command(path)}"
    for magic, description in NON_CAPTURE_FORMATS.items():
        if header.startswith(magic):
            return f"not a capture but {description}"
    if header.startswith(b"ustar", TAR_MAGIC_OFFSET):
        return "not a capture but a tar archive; unpack it first"
    if not any(header):
        return "not a capture: it starts with nothing but zeros"
    if all(byte >= 0x20 or byte in b"\t\r\n" for byte in header):
        return "not a capture but text, such as a CSV export; save the packets as pcapng, or use `tcpdump -w FILE`"
    # ERF and EtherPeek, among others, have no magic number.
    return f"neither pcap nor pcapng; if Wireshark opens it, convert it with: {format_editcap_command(path)}"


def build_format_error(stream: InputStream) -> InputError:
    header = bytes(stream.fill_buffer(0, HEADER_BYTES)[:HEADER_BYTES])
    return InputError(f"{stream.name}: {(not header and stream.error) or describe_format(header, stream.path)}")
