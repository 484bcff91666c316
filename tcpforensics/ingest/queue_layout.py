"""Flags and sizes of the records in a `PackedSegmentQueue`."""

from tcpforensics.protocols.message_types import MAX_PREFIX_BYTES

# Queue flags, set by `PacketIngestor`.
FROM_HIGHER_ENDPOINT = 1  # the packet's direction within its bucket
FULL_RECORD = 2  # needs a connection lookup; compact records reuse their direction's last lookup
DUPLICATE_FRAME = 4  # a copy of an earlier frame
CLOCK_STEPPED = 8  # the capture clock stepped backward at this frame
AFTER_END_TIME = 16  # after the selected time range
COPY_NOTICE = 32  # `payload_prefix` holds a `CopyNotice`

# Sizes in a `PackedSegmentQueue`, in 64-bit words.
COMPACT_RECORD_WORDS = 14  # maximum, with four SACK blocks
FULL_RECORD_WORDS = COMPACT_RECORD_WORDS + 11
MAX_RECORD_WORDS = FULL_RECORD_WORDS + MAX_PREFIX_BYTES // 8
MAX_BUCKET_WORDS = 49_152  # about 8,000 packets of one connection
