"""Lists the members of zip, tar and 7z archives. No member is written to the path that it names."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from tcpforensics.errors import InputError
lazy from tcpforensics.grading.seven_zip import extract_7z

SEVEN_ZIP_MAGIC, RAR_MAGIC, ZIP_MAGIC = b"7z\xbc\xaf\x27\x1c", b"Rar!", b"PK"
ZIP_ENCRYPTED, ZIP_UTF8 = 0x1, 0x800  # APPNOTE.TXT §4.4.4
ZIP_DEFAULT_ENCODING = "cp437"  # APPNOTE.TXT appendix D

type Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class ArchiveMember(NamedTuple):
    name: str
    size: int
    opener: Opener | None  # None for a directory
    needs_encoding: bool = False  # its name is in a code page that the archive does not state


class ArchiveOptions(NamedTuple):
    zip_encoding: str | None
    reserve_member: Callable[[int, bool], None]  # takes (declared size, is_skippable); raises InputError past a limit
    make_temporary_path: Callable[[], Path]


@contextmanager
def open_archive(path: str, options: ArchiveOptions) -> Iterator[list[ArchiveMember]]:
    """Yield the members. Every declared size is reserved before any member is decompressed."""
    with open(path, "rb") as file:
        magic = file.read(len(SEVEN_ZIP_MAGIC))
    if magic == SEVEN_ZIP_MAGIC:
        copies = extract_7z(path, options.reserve_member, options.make_temporary_path)
        yield [ArchiveMember(name, copy.stat().st_size, partial(_open_copy, copy)) for name, copy in copies]
        for _, copy in copies:
            copy.unlink()
    elif magic.startswith(RAR_MAGIC):
        raise InputError("RAR archives are not read; unpack it, and grade the files with --student")
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            yield [_describe_tar_member(tar, entry, options) for entry in tar]
    else:
        try:
            archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile:
            raise InputError("not a complete zip, tar or 7z archive; was its download or upload truncated?") from None
        with archive:
            yield [_describe_zip_member(archive, info, options) for info in archive.infolist()]


def _open_copy(path: Path) -> IO[bytes]:
    return path.open("rb")


def _describe_tar_member(tar: tarfile.TarFile, entry: tarfile.TarInfo, options: ArchiveOptions) -> ArchiveMember:
    options.reserve_member(entry.size, False)
    extract = partial(tar.extractfile, entry) if entry.isfile() else None  # a regular file always opens
    return ArchiveMember(entry.name, entry.size, extract)  # type: ignore[arg-type]


def _describe_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, options: ArchiveOptions) -> ArchiveMember:
    options.reserve_member(info.file_size, True)
    name = _decode_zip_name(info, options.zip_encoding)
    opener = None if (name or info.filename).endswith(("/", "\\")) else partial(_open_zip_member, archive, info)
    return ArchiveMember(name or info.filename, info.file_size, opener, name is None)


def _decode_zip_name(info: zipfile.ZipInfo, encoding: str | None) -> str | None:
    """Return None if the name needs an `encoding`. macOS and Info-ZIP write UTF-8 without setting `ZIP_UTF8`."""
    if info.flag_bits & ZIP_UTF8 or info.filename != info.orig_filename:  # the latter: a Unicode Path field, §4.6.9
        return info.filename
    stored = info.filename.encode(ZIP_DEFAULT_ENCODING)
    with suppress(UnicodeError):
        return stored.decode()
    return stored.decode(encoding, "replace") if encoding else None


def _open_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    if info.flag_bits & ZIP_ENCRYPTED:
        raise InputError("it is protected by a password")
    return archive.open(info)
