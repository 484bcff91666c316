"""Numeric sentinels for values that have not been observed. Compiled modules compare them in C."""

UNSET_TIME = 1e18  # sentinel for a time or delay that has not been observed
UNSET_SEQ = 1 << 62  # sentinel for a sequence number or byte count
