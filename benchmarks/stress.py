"""Synthetic header-only captures that expose quadratic time or unbounded memory in a tracker."""

import struct
from collections.abc import Iterator

from benchmarks import pcap
from benchmarks.pcap import ACK, FIN, IPV4, PSH, SYN, US_PER_S, PcapRecord

EPOCH_US = 1_700_000_000 * US_PER_S
MSS = 1000  # a million segments fit the maximum window, 2³⁰ bytes (RFC 7323 §2.3)
SYN_OPTIONS = struct.pack("!BBH4B4B", 2, 4, MSS, 1, 1, 4, 2, 1, 3, 3, 14)  # MSS, SACK permitted, window scale 14
SACK_BLOCKS = 3
HEADERS = struct.Struct("!6s6s2s BxHHHBBxxII HHIIBBHxxxx")
CLIENT_MAC, SERVER_MAC = bytes.fromhex("020000000001"), bytes.fromhex("020000000002")
FIRST_CLIENT, SERVER = 0x0A000001, 0xC0000201  # 10.0.0.1 and 192.0.2.1
CLIENT_ISN, SERVER_ISN = 1_000_000, 2_000_000


class SyntheticConnection:
    """Builds the frames of client `number`. Sequence numbers are relative; times are in microseconds."""

    def __init__(self, number: int = 0) -> None:
        self.client = (CLIENT_MAC, FIRST_CLIENT + number, 32768 + number % 28_000, CLIENT_ISN)
        self.server = (SERVER_MAC, SERVER, 80, SERVER_ISN)
        self.packets_sent = {True: 0, False: 0}

    def build_frame(
        self, time: int, from_client: bool, flags: int, seq: int, ack: int, length: int = 0, options: bytes = b""
    ) -> PcapRecord:
        ends = (self.client, self.server) if from_client else (self.server, self.client)
        (mac, address, port, isn), (peer_mac, peer, peer_port, peer_isn) = ends
        options = SYN_OPTIONS if flags & SYN else options
        self.packets_sent[from_client] += 1
        ip_length, tcp_words = 40 + len(options) + length, 5 + len(options) // 4
        numbers = ((isn + seq) % 2**32, (peer_isn + ack) % 2**32 if flags & ACK else 0)
        ip = (0x45, ip_length, self.packets_sent[from_client] % 65536, 0x4000, 64, 6, address, peer)
        headers = HEADERS.pack(peer_mac, mac, IPV4, *ip, port, peer_port, *numbers, tcp_words << 4, flags, 65535)
        return PcapRecord(EPOCH_US + time, 14 + ip_length, pcap.update_ip_checksum(bytearray(headers + options)))


def _get_start_seq(segment: int) -> int:
    return 1 + segment * MSS


def generate_unanswered_syns(count: int) -> Iterator[PcapRecord]:
    """Yield `count` SYNs from distinct addresses, at 100,000 per second."""
    return (SyntheticConnection(number).build_frame(number * 10, True, SYN, 0, 0) for number in range(count))


def generate_alternating_loss(count: int) -> Iterator[PcapRecord]:
    """Yield a sender-side capture: `count` segments in flight, every even one lost and then retransmitted."""
    flow, rtt, holes = SyntheticConnection(), count + 100_000, range(0, count - 1, 2)
    yield flow.build_frame(0, True, SYN, 0, 0)
    yield flow.build_frame(rtt, False, SYN | ACK, 0, 1)
    yield flow.build_frame(rtt + 1, True, ACK, 1, 1)
    for segment in range(2 * len(holes)):
        yield flow.build_frame(rtt + 2 + segment, True, ACK, _get_start_seq(segment), 1, MSS)
    for hole in holes:
        arrived = range(hole + 1, 0, -2)[:SACK_BLOCKS]
        edges = [(CLIENT_ISN + _get_start_seq(segment + side)) % 2**32 for segment in arrived for side in (0, 1)]
        sack = struct.pack(f"!4B{len(edges)}I", 1, 1, 5, 2 + 4 * len(edges), *edges)
        yield flow.build_frame(2 * rtt + 3 + hole, False, ACK, 1, 1, options=sack)
        yield flow.build_frame(2 * rtt + 4 + hole, True, ACK, _get_start_seq(hole), 1, MSS)
    for hole in holes:
        yield flow.build_frame(3 * rtt + 4 + hole, False, ACK, 1, _get_start_seq(hole + 2))


def generate_unacked_flow(count: int) -> Iterator[PcapRecord]:
    """Yield `count` segments of one flow, without the reverse direction."""
    flow = SyntheticConnection()
    yield flow.build_frame(0, True, SYN, 0, 0)
    for segment in range(count):
        yield flow.build_frame(40_000 + segment * 10, True, ACK, _get_start_seq(segment), 1, MSS)


REQUEST_BYTES, RESPONSE_BYTES = 200, 900
TRANSACTION_PACKETS = (  # client side: elapsed RTTs, then the arguments of `build_frame`
    (0, True, SYN, 0, 0, 0),
    (1, False, SYN | ACK, 0, 1, 0),
    (1, True, ACK, 1, 1, 0),
    (1, True, PSH | ACK, 1, 1, REQUEST_BYTES),
    (2, False, PSH | ACK, 1, 1 + REQUEST_BYTES, RESPONSE_BYTES),
    (2, True, FIN | ACK, 1 + REQUEST_BYTES, 1 + RESPONSE_BYTES, 0),
    (3, False, FIN | ACK, 1 + RESPONSE_BYTES, 2 + REQUEST_BYTES, 0),
    (3, True, ACK, 2 + REQUEST_BYTES, 2 + RESPONSE_BYTES, 0),
)
TICK_US, TICKS_PER_RTT = 100, 200


def generate_short_connections(count: int) -> Iterator[PcapRecord]:
    """Yield `count` single-transaction connections with a 20 ms RTT. One starts per tick, so 600 are concurrent."""
    lifetime = TRANSACTION_PACKETS[-1][0] * TICKS_PER_RTT
    open_connections: dict[int, SyntheticConnection] = {}
    for tick in range(count + lifetime):
        if tick < count:
            open_connections[tick] = SyntheticConnection(tick)
        for step, (round_trips, from_client, flags, seq, ack, length) in enumerate(TRANSACTION_PACKETS):
            if flow := open_connections.get(tick - round_trips * TICKS_PER_RTT):
                yield flow.build_frame(tick * TICK_US + step, from_client, flags, seq, ack, length)
        open_connections.pop(tick - lifetime, None)
