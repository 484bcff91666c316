"""The pcapng block types and option codes that the reader and the writer share (draft-ietf-opsawg-pcapng)."""

ENHANCED_PACKET_BLOCK = 6

OPT_COMMENT = 1
IF_NAME = 2
IF_DESCRIPTION = 3
IF_TSRESOL = 9
