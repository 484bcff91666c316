"""Extracts a 7z archive with py7zr. A solid archive has no random access, so all members are copied in one pass."""

from collections.abc import Callable
from pathlib import Path

from py7zr import PasswordRequired, SevenZipFile
from py7zr.io import NullIO, WriterFactory

from tcpforensics.errors import InputError, attribute_errors_to_tmpdir


class MemberWriter(NullIO):
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch(exist_ok=False)

    def write(self, data: bytes | bytearray) -> int:
        with self._path.open("ab") as file:
            return file.write(data)


class MemberWriterFactory(WriterFactory):
    def __init__(self, make_path: Callable[[], Path]) -> None:
        self._make_path = make_path
        self.copies: list[tuple[str, Path]] = []

    def create(self, filename: str) -> MemberWriter:
        self.copies.append((filename, path := self._make_path()))
        return MemberWriter(path)


def extract_7z(
    path: str, reserve_member: Callable[[int, bool], None], make_path: Callable[[], Path]
) -> list[tuple[str, Path]]:
    """Return (member name, temporary copy) for each file."""
    factory = MemberWriterFactory(make_path)
    try:
        with open(path, "rb") as file, SevenZipFile(file) as archive:  # given a file object, py7zr starts no threads
            for member in archive.list():
                reserve_member(member.uncompressed, False)
            with attribute_errors_to_tmpdir():
                archive.extractall(factory=factory)
    except PasswordRequired:
        raise InputError("it is protected by a password") from None
    return factory.copies
