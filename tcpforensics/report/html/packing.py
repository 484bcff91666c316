"""Compresses the page's data and encodes it as Base64, so that it cannot be parsed as markup. See `unpack.js`."""

import zlib
from base64 import b64encode

import numpy as np
from msgspec.json import encode

from tcpforensics.graphs.downsampling import Float64Array

COMPRESSION_LEVEL = 1  # zlib level 3 is 40% slower for 3% smaller output


class ArrayStore:
    """Deduplicated numeric arrays. Layers drawn from the same packets share their time and frame arrays."""

    def __init__(self) -> None:
        self.index_by_content: dict[bytes, int] = {}

    def add(self, values: Float64Array, scale: float = 1) -> dict[str, float]:
        """Store `values` quantized to 1/`scale`, delta-encoded and byte-shuffled for better compression."""
        deltas = np.diff(np.rint(values * scale), prepend=0.0).astype("<f8")
        planes = deltas.view(np.uint8).reshape(-1, 8).T.tobytes()
        return {"array": self.index_by_content.setdefault(planes, len(self.index_by_content)), "perUnit": scale}


def pack_document(document: object, arrays: ArrayStore | None = None) -> bytes:
    """Return one line of JSON for `document`, followed by `arrays`, compressed and Base64-encoded."""
    stored = list(arrays.index_by_content) if arrays else []
    header = {"document": document, "lengths": [len(planes) // 8 for planes in stored]}
    content = b"".join([encode(header, enc_hook=lambda numbers: numbers.tolist()), b"\n", *stored])
    return b64encode(zlib.compress(content, COMPRESSION_LEVEL))
