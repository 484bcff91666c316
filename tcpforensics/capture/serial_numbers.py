"""Constants of 32-bit serial numbers, in a plain module so that other modules can import them."""

MASK32 = 0xFFFFFFFF  # sequence numbers and timestamps wrap at 32 bits
HALF32 = 0x80000000
MAX_SEQ_JUMP = 1 << 22  # bytes from a direction's previous sequence number; more suggests another connection
