"""Replaces addresses, host names, URL paths and file names with pseudonyms.

A pseudonym is an HMAC under a secret key. An unkeyed hash could be reversed by trying every IPv4 address.
"""

import os
from itertools import count
from pathlib import Path
lazy import hmac
lazy import secrets
lazy from tempfile import NamedTemporaryFile

from tcpforensics.errors import InputError

KEY_VARIABLE = "TCPFORENSICS_ANONYMIZE_KEY"
MIN_KEY_LENGTH = 16
IPV4_PREFIX = 0xF0  # 240.0.0.0/4 is reserved (RFC 1112 §4); its upper half would read like netmasks
IPV6_PREFIX = bytes.fromhex("3fff").ljust(10, b"\0")  # 3fff::/20 is for documentation (RFC 9637)
TOKEN_BYTES = 5


class Anonymizer:
    """Picklable. Equal keys give equal pseudonyms in every process and every run."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._pseudonyms: dict[bytes, bytes] = {}  # by packed address
        self._assigned: set[bytes] = set()

    def anonymize_address(self, address: bytes) -> bytes:
        """Return a packed address of the same IP version. Distinct addresses get distinct pseudonyms."""
        if address not in self._pseudonyms:
            candidates = (self._derive_address(address, attempt) for attempt in count())
            self._pseudonyms[address] = next(item for item in candidates if item not in self._assigned)
            self._assigned.add(self._pseudonyms[address])
        return self._pseudonyms[address]

    def anonymize_host_name(self, name: str) -> str:
        """A single-label `name` stays a single label, since a failed lookup of one is rated differently."""
        return f"host-{self._derive_token('host', name)}" + (".invalid" if "." in name else "")

    def anonymize_url_path(self, path: str) -> str:
        return f"/path-{self._derive_token('path', path)}"

    def anonymize_file_name(self, path: str) -> str:
        return f"capture-{self._derive_token('file', os.path.abspath(path))}"

    def _derive_address(self, address: bytes, attempt: int) -> bytes:
        digest = hmac.digest(self._key, b"address %d %b" % (attempt, address), "sha256")
        if len(address) == 4:
            return bytes([IPV4_PREFIX | digest[0] >> 5]) + digest[1:4]
        return IPV6_PREFIX + digest[: len(address) - len(IPV6_PREFIX)]

    def _derive_token(self, domain: str, text: str) -> str:
        return hmac.digest(self._key, os.fsencode(f"{domain} {text}"), "sha256")[:TOKEN_BYTES].hex()


def load_anonymizer() -> Anonymizer:
    """Use the key in `KEY_VARIABLE`, or else the user's key file, which the first call creates."""
    origin, key = KEY_VARIABLE, os.fsencode(os.environ.get(KEY_VARIABLE, ""))
    if not key:
        path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "tcpforensics", "key")
        try:
            if not path.exists():
                _create_key_file(path)
            origin, key = str(path), path.read_bytes()
        except OSError as error:
            raise InputError(f"--anonymize needs a key in {path} ({error.strerror}) or in {KEY_VARIABLE}") from None
    if len(key := key.strip()) < MIN_KEY_LENGTH:
        raise InputError(f"{origin} must hold a key of at least {MIN_KEY_LENGTH} characters, got {len(key)}")
    return Anonymizer(key)


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent) as file:  # mode 0600
        print(secrets.token_hex(), file=file, flush=True)
        try:
            os.link(file.name, path)
        except FileExistsError:  # a concurrent run created it
            return
