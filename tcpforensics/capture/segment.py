# cython: language_level=3
"""One decoded TCP segment. The reader reuses one instance for every packet."""

from tcpforensics.capture.four_tuple import FourTuple
from tcpforensics.common.native import Native

MASK31 = 0x7FFFFFFF
HASH_MULTIPLIER = 0x2C1B3C6D


class Segment(Native):
    frame: int  # 1-based frame number, as in Wireshark
    time_ns: int  # since the epoch, from 0 to 2**62
    interface_id: int  # pcapng interface | SLL2 interface index << 16 | SLL_OUTGOING
    encapsulation_id: int  # hash of VLAN and tunnel IDs; 0 if there are none

    # An address is two signed 64-bit halves; the high half is 0 for IPv4.
    is_ipv6: bool
    src_high: int
    src_low: int
    dst_high: int
    dst_low: int
    ip_id: int  # ABSENT in IPv6
    ttl: int
    ecn: int  # the IP header's 2-bit ECN field
    header_bytes: int  # from the start of the frame to the end of the TCP options
    ip_header_bytes: int  # of the innermost IP header and the TCP header, options included

    src_port: int
    dst_port: int
    seq: int  # raw, 32 bits
    ack: int
    flags: int
    window: int  # raw, unscaled
    payload_len: int  # from the IP header, regardless of snaplen
    captured_len: int  # payload bytes present in the file

    # Options are ABSENT when missing. The first four are only set in a SYN.
    mss: int
    window_scale: int
    sack_permitted: bool
    fast_open: bool
    tsval: int
    tsecr: int
    has_mptcp: bool
    options_truncated: bool  # by the snaplen; complete options were parsed
    sack_count: int
    sack_left_0: int
    sack_right_0: int
    sack_left_1: int
    sack_right_1: int
    sack_left_2: int
    sack_right_2: int
    sack_left_3: int
    sack_right_3: int

    message_type: int  # what the payload's first bytes look like
    payload_prefix: bytes | None  # of a message that is parsed; of an ICMP error, its source address

    # Otherwise it is a DNS message in UDP, or the header that an ICMP error quotes, and the TCP fields are invalid.
    is_tcp: bool
    icmp_type_and_code: int  # ABSENT unless it is an ICMP error
    next_hop_mtu: int  # of a "too big" error (0 if it names none); otherwise ABSENT

    def hash_four_tuple(self) -> int:
        """Return a hash of the addresses and ports that is equal for both directions."""
        src_hash = hash_endpoint(self.src_high, self.src_low, self.src_port)
        mixed = ((src_hash + hash_endpoint(self.dst_high, self.dst_low, self.dst_port)) & MASK31) * HASH_MULTIPLIER
        return (mixed ^ mixed >> 29) & MASK31

    def copy_from(self, other: Segment) -> None:
        self.frame, self.time_ns, self.interface_id = other.frame, other.time_ns, other.interface_id
        self.encapsulation_id, self.is_ipv6, self.src_high = other.encapsulation_id, other.is_ipv6, other.src_high
        self.src_low, self.dst_high, self.dst_low = other.src_low, other.dst_high, other.dst_low
        self.ip_id, self.ttl, self.ecn, self.header_bytes = other.ip_id, other.ttl, other.ecn, other.header_bytes
        self.ip_header_bytes, self.src_port, self.dst_port = other.ip_header_bytes, other.src_port, other.dst_port
        self.seq, self.ack, self.flags, self.window = other.seq, other.ack, other.flags, other.window
        self.payload_len, self.captured_len, self.mss = other.payload_len, other.captured_len, other.mss
        self.window_scale, self.sack_permitted = other.window_scale, other.sack_permitted
        self.fast_open, self.tsval, self.tsecr = other.fast_open, other.tsval, other.tsecr
        self.has_mptcp, self.options_truncated = other.has_mptcp, other.options_truncated
        self.sack_count, self.sack_left_0, self.sack_right_0 = other.sack_count, other.sack_left_0, other.sack_right_0
        self.sack_left_1, self.sack_right_1, self.sack_left_2 = other.sack_left_1, other.sack_right_1, other.sack_left_2
        self.sack_right_2, self.sack_left_3 = other.sack_right_2, other.sack_left_3
        self.sack_right_3, self.message_type = other.sack_right_3, other.message_type
        self.payload_prefix, self.is_tcp = other.payload_prefix, other.is_tcp
        self.icmp_type_and_code, self.next_hop_mtu = other.icmp_type_and_code, other.next_hop_mtu

    def get_four_tuple(self) -> FourTuple:
        return self.is_ipv6, (self.src_high, self.src_low, self.src_port), (self.dst_high, self.dst_low, self.dst_port)

    def set_four_tuple(self, four_tuple: FourTuple) -> None:
        self.is_ipv6 = four_tuple[0]
        self.src_high, self.src_low, self.src_port = four_tuple[1]
        self.dst_high, self.dst_low, self.dst_port = four_tuple[2]

    def is_from_higher_endpoint(self) -> bool:
        """Distinguish the two directions by an arbitrary ordering of the endpoints."""
        return 2 * self.src_port + (self.src_low > self.dst_low) > 2 * self.dst_port

    def fits_compact_record(self) -> bool:
        """Return whether the payload is under 64 MiB and the headers are under 1 KiB."""
        return self.payload_len >> 26 | (self.header_bytes | self.ip_header_bytes) >> 10 == 0

    def get_sack_left(self, index: int) -> int:
        if index < 2:
            return self.sack_left_1 if index else self.sack_left_0
        return self.sack_left_2 if index == 2 else self.sack_left_3

    def get_sack_right(self, index: int) -> int:
        if index < 2:
            return self.sack_right_1 if index else self.sack_right_0
        return self.sack_right_2 if index == 2 else self.sack_right_3

    def set_sack(self, index: int, left: int, right: int) -> None:
        if index == 0:
            self.sack_left_0, self.sack_right_0 = left, right
        elif index == 1:
            self.sack_left_1, self.sack_right_1 = left, right
        elif index == 2:
            self.sack_left_2, self.sack_right_2 = left, right
        else:
            self.sack_left_3, self.sack_right_3 = left, right


def hash_endpoint(high: int, low: int, port: int) -> int:
    folded = high ^ low
    mixed = ((folded ^ folded >> 31) & MASK31) * HASH_MULTIPLIER
    mixed = ((mixed >> 20) + port & MASK31) * HASH_MULTIPLIER
    return mixed >> 25


def pack_address(is_ipv6: bool, high: int, low: int) -> bytes:
    return high.to_bytes(8, signed=True) + low.to_bytes(8, signed=True) if is_ipv6 else low.to_bytes(4)
