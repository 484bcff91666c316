"""Validates host names from packets, so that no other payload can reach a report in their place."""

import re

HOST_NAME = re.compile(rb"[\w.:-]{1,253}")


def decode_host_name(name: bytes) -> str | None:
    return name.decode().lower() if HOST_NAME.fullmatch(name) else None
