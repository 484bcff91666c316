"""Finds captures, forms and logs in directories and archives. Members are extracted to numbered files."""

import io
import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from tcpforensics.capture.reader import CaptureReader
from tcpforensics.errors import InputError, attribute_errors_to_tmpdir, describe_input_error
from tcpforensics.grading import archives
from tcpforensics.grading.answer_form import read_form
from tcpforensics.grading.archives import Opener

MAX_MEMBERS = 50_000  # per archive, including nested archives
MAX_MEMBER_BYTES = 1 << 30  # the longest run of part 3 is 250 MB at full snaplen
MAX_EXTRACTED_BYTES = 16 << 30
MAX_ARCHIVE_DEPTH = 4  # sections, course site, student, and one spare level
HEADER_BYTES = 1 << 20  # bzip2 produces no output before a complete 900 kB block
ROSTER_NAME = "submission_metadata.yml"  # Gradescope metadata

CAPTURE_NAME = re.compile(r"\.(pcap\d*|pcapng|cap|dmp|ntar)(\.(gz|xz|zst|bz2|lz4))?$", re.I)
ARCHIVE_NAME = re.compile(r"\.(zip|7z|rar|tar|tgz|tar\.(gz|xz|bz2|zst))$", re.I)
IGNORED_NAME = re.compile(r"\.[^.].*|__MACOSX|Thumbs\.db|desktop\.ini|~\$.*", re.I | re.S)
DOCUMENT_NAME = re.compile(r"\.(csv|tsv|txt|log|json|xlsx?|ods|numbers)$", re.I)
RECEIPT_NAME = re.compile(r"_attempt_\d{4}(-\d\d){5}\.txt$")  # Blackboard's, which states the user name
ARCHIVE_MAGICS = (archives.ZIP_MAGIC, archives.SEVEN_ZIP_MAGIC, archives.RAR_MAGIC)
LOG_MARKERS = frozendict(ss=(b"lport", b"cwnd"), iperf3=(b'"connected"', b'"intervals"'))
CAPTURE, FORM, METADATA = "capture", "form", "metadata"  # kinds of file, beside the keys of `LOG_MARKERS`

_normalize_name = partial(unicodedata.normalize, "NFC")  # macOS stores names decomposed

type Parts = tuple[str, ...]
type FileTree = list[SubmissionFile]


class SubmissionFile(NamedTuple):
    """A file, identified by its path components below the CLI argument. A directory or archive ends in ""."""

    parts: Parts
    path: str | None = None  # readable; None for a file of no interest
    error: str | None = None
    kind: str = CAPTURE

    @property
    def is_work(self) -> bool:
        """Whether this is a capture, form or log, including an unreadable one."""
        return self.kind != METADATA and (self.error is not None or self.path is not None)

    @property
    def is_capture(self) -> bool:
        return self.is_work and self.kind == CAPTURE


class SubmissionScanner:
    """Extracts archive members to a temporary directory, which must outlive the returned paths."""

    def __init__(
        self,
        temporary_directory: Path,
        excluded_path: Path | None = None,
        document_kinds: Collection[str] = (),
        zip_encoding: str | None = None,
    ) -> None:
        """`document_kinds` holds `FORM` and the kinds of log to look for. Other documents are passed over."""
        self._temporary_directory = temporary_directory
        self._excluded_path = excluded_path and excluded_path.resolve()
        self._document_kinds = document_kinds
        self._archive_options = archives.ArchiveOptions(zip_encoding, self._reserve_member, self._make_temporary_path)
        self._copy_count = self._member_count = self._extracted_bytes = 0
        self.inputs: list[str] = []
        self.undecoded_names: list[str] = []  # zip members that need `zip_encoding`

    def scan_path(self, path: str) -> FileTree:
        """List the files under `path`. The first component of each is the base name of `path`."""
        if path == "-":
            return self._scan_file(("standard input.pcap",), lambda: nullcontext(sys.stdin.buffer), None, 0)
        parts = (_normalize_name(os.path.basename(os.path.abspath(path))),)
        return list(self._scan_directory(parts, path)) if os.path.isdir(path) else self._scan_disk_file(parts, path)

    def _scan_directory(self, parts: Parts, root: str) -> Iterator[SubmissionFile]:
        pending, visited = [(parts, root)], {self._excluded_path} - {Path(root).resolve()}
        while pending:
            parts, directory = pending.pop()
            if (real_path := Path(directory).resolve()) in visited:  # symlink cycle
                continue
            visited.add(real_path)
            yield SubmissionFile((*parts, ""))
            try:
                names = sorted(name for name in os.listdir(directory) if not IGNORED_NAME.fullmatch(name))
            except OSError as error:
                yield SubmissionFile((*parts, ""), error=f"{parts[-1]}: {describe_input_error(error)}")
                continue
            for name in names:
                child_parts, path = (*parts, _normalize_name(name)), os.path.join(directory, name)
                if os.path.isdir(path):
                    pending.append((child_parts, path))
                elif os.path.isfile(path) and Path(path).resolve() != self._excluded_path:
                    yield from self._scan_disk_file(child_parts, path)

    def _scan_disk_file(self, parts: Parts, path: str) -> FileTree:
        self._member_count = self._extracted_bytes = 0
        seekable_path = path if os.path.isfile(path) else None
        files = self._scan_file(parts, lambda: io.BufferedReader(io.FileIO(path)), seekable_path, 0)
        if files != [SubmissionFile(parts)]:  # a previous gradebook is not an input, so it may be overwritten
            self.inputs.append(path)
        return files

    def _scan_file(self, parts: Parts, opener: Opener, path: str | None, depth: int, size: int = 0) -> FileTree:
        """Classify one file. `path` is None for a non-seekable stream, which is then copied."""
        name = parts[-1]
        try:
            with opener() as file:
                header = file.read(HEADER_BYTES)
                is_capture = _is_capture(header)
                is_misnamed_archive = header.startswith(ARCHIVE_MAGICS) and CAPTURE_NAME.search(name)
                is_archive = not is_capture and (is_misnamed_archive or ARCHIVE_NAME.search(name))
                kind: str | None = CAPTURE
                if not (is_capture or is_archive) and CAPTURE_NAME.search(name):
                    path = path or self._extract_file(header, io.BytesIO(), 0)  # the header suffices for a format error
                elif not (is_capture or is_archive):
                    try:
                        kind = self._classify_document(name, header)
                    except InputError as error:
                        return [SubmissionFile(parts, error=f"{name}: {error}", kind=FORM)]
                if kind is None:
                    return [SubmissionFile(parts)]
                path = path or self._extract_file(header, file, size)
            return (
                self._scan_archive(parts, path, depth + 1) if is_archive else [SubmissionFile(parts, path, None, kind)]
            )
        except Exception as error:  # archive formats and decompressors share no exception class
            reason = describe_input_error(error) or "the data is truncated"
            if depth and not (CAPTURE_NAME.search(name) or ARCHIVE_NAME.search(name)):
                return [SubmissionFile(parts)]
            return [SubmissionFile(parts, error=f"{name}: {reason}")]

    def _classify_document(self, name: str, header: bytes) -> str | None:
        """Return the kind of a file that is no capture, or None. Raise `InputError` for an unreadable form."""
        if name == ROSTER_NAME or RECEIPT_NAME.search(name):
            return METADATA
        if not DOCUMENT_NAME.search(name):
            return None
        if FORM in self._document_kinds and read_form(name, header):
            return FORM
        text = header.replace(b"\0", b"").lower()  # the markers are ASCII, also in UTF-16
        kinds = (kind for kind, markers in LOG_MARKERS.items() if all(marker in text for marker in markers))
        return next((kind for kind in kinds if kind in self._document_kinds), None)

    def _make_temporary_path(self) -> Path:
        self._copy_count += 1
        return self._temporary_directory / str(self._copy_count)

    def _extract_file(self, header: bytes, rest: IO[bytes], size: int) -> str:
        if size > MAX_MEMBER_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
        path = self._make_temporary_path()
        with attribute_errors_to_tmpdir(), path.open("xb") as copy:
            copy.write(header)
            shutil.copyfileobj(rest, copy)
        return str(path)

    def _scan_archive(self, parts: Parts, path: str, depth: int) -> FileTree:
        if depth > MAX_ARCHIVE_DEPTH:
            raise InputError(f"archives nest more than the limit of {MAX_ARCHIVE_DEPTH} deep")
        parts = (*parts[:-1], ARCHIVE_NAME.sub("", parts[-1]) or parts[-1])
        files = [SubmissionFile((*parts, ""))]
        quota = self._member_count, self._extracted_bytes
        try:
            with archives.open_archive(path, self._archive_options) as members:
                for member in members:
                    files += self._scan_member(parts, member, depth)
        except InputError:
            self._member_count, self._extracted_bytes = quota  # a rejected archive consumes none
            raise
        if depth > 1:
            os.unlink(path)  # a temporary copy
        return files

    def _scan_member(self, parts: Parts, member: archives.ArchiveMember, depth: int) -> FileTree:
        names = [name for name in re.split(r"[/\\]", _normalize_name(member.name)) if name not in ("", ".", "..")]
        if not names or any(IGNORED_NAME.fullmatch(name) for name in names):
            return []
        if member.needs_encoding:
            self.undecoded_names.append(member.name)
        if member.opener is None:
            return [SubmissionFile((*parts, *names, ""))]
        return self._scan_file((*parts, *names), member.opener, None, depth, member.size)

    def _reserve_member(self, size: int, is_skippable: bool) -> None:
        """Enforce the limits on a declared `size`, which bounds extraction. Only zip can skip a member for free."""
        if size > MAX_MEMBER_BYTES and not is_skippable:
            raise InputError(f"a file in it unpacks to more than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
        self._member_count += 1
        self._extracted_bytes += size if size <= MAX_MEMBER_BYTES else HEADER_BYTES
        if self._member_count > MAX_MEMBERS:
            raise InputError(f"it holds more than the limit of {MAX_MEMBERS:,} files")
        if self._extracted_bytes > MAX_EXTRACTED_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_EXTRACTED_BYTES >> 30} GiB in all")


def _is_capture(header: bytes) -> bool:
    try:
        with closing(CaptureReader([io.BytesIO(header)])):
            return True
    except InputError:
        return False
