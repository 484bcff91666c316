"""A connection that the capture holds more than once gives the result of a single copy."""

import ipaddress
import struct
from dataclasses import dataclass, replace
from functools import cache
from random import Random

import dpkt
import pytest

from tcpforensics.capture.flags import ACK, SYN
from tcpforensics.metrics import Metrics
from tests import packets as p
from tests.timeline import TimelineSetup, get_findings, read_flows, simulate_capture

TRANSFER = """
    0.000 > 1:10001 split
    0.041 < ack 10001
    0.041 > 10001:11001 lost
    0.042 > 11001:14001 split
    0.082 < ack 10001 sack 11001:12001
    0.0821 < ack 10001 sack 11001:13001
    0.0822 < ack 10001 sack 11001:14001
    0.083 > 10001:11001
    0.123 < ack 14001
    0.124 > 14001:15001 psh lost
    0.500 > 14001:15001 psh
    0.540 < ack 15001
"""
COMPARED_METRICS = ("bytes", "resends", "fast_resends", "lost_segments", "duplicate_acks", "missed_bytes")
RANDOM_ISN = 3_000_000_000


@dataclass(frozen=True)
class CaptureSide:
    """How the second copy of each packet differs. The offsets apply to the endpoints and their sequence spaces."""

    client_address: int = 0
    client_port: int = 0
    server_address: int = 0
    server_port: int = 0
    client_seq: int = 0
    server_seq: int = 0
    ip_id: int = 0
    hop_count: int = 1
    delay_us: int = 4


TRANSLATIONS = {
    "snat": CaptureSide(client_address=50, client_port=7),
    "dnat": CaptureSide(server_address=60, server_port=8000),
    "full nat": CaptureSide(client_address=50, client_port=7, server_address=60),
    "port only": CaptureSide(client_port=7, hop_count=0),
    "queued": CaptureSide(client_address=50, delay_us=300),
    "client isn": CaptureSide(client_seq=10**9, hop_count=0),
    "server isn": CaptureSide(server_seq=2 * 10**9, hop_count=0),
    "both isns": CaptureSide(client_seq=10**9, server_seq=2 * 10**9),
}


@cache
def simulate_packets(**setup):
    """Return the (time, is from client, is lost, IP packet) of each packet of TRANSFER."""
    captured = simulate_capture(TRANSFER, TimelineSetup(origin=RANDOM_ISN, **setup))
    return [(frame.time, line.side == ">", "lost" in line.words, frame.data[14:]) for line, frame in captured]


def translate_packet(data, is_from_client, side):
    packet = dpkt.ip6.IP6(data) if data[0] >> 4 == 6 else dpkt.ip.IP(data)
    tcp = packet.data
    client = side.client_address, side.client_port, side.client_seq
    server = side.server_address, side.server_port, side.server_seq
    source, destination = (client, server) if is_from_client else (server, client)
    options = tcp.opts
    if options[-12:-8] == p.build_sack((0, 0))[:4]:
        options = options[:-12] + p.build_sack([edge + destination[2] for edge in struct.unpack(">II", options[-8:])])
    header = p.build_tcp(
        tcp.data,
        sport=tcp.sport + source[1],
        dport=tcp.dport + destination[1],
        seq=tcp.seq + source[2],
        ack=tcp.ack + destination[2] if tcp.flags & ACK else 0,
        flags=tcp.flags,
        window=tcp.win,
        options=options,
    )
    src, dst = ipaddress.ip_address(packet.src) + source[0], ipaddress.ip_address(packet.dst) + destination[0]
    return bytes(p.build_ip(header, src=str(src), dst=str(dst), ip_id=getattr(packet, "id", 0) + side.ip_id))


def set_ttl(data, ttl):
    offset = 7 if data[0] >> 4 == 6 else 8
    return data[:offset] + bytes([ttl]) + data[offset + 1 :]


def build_link_frame(data, time, link, interface, is_outgoing):
    if link == "sll2":
        return p.build_frame(p.build_sll2(data, interface=interface), time=time, link_type=276)
    if link == "sll":
        header = dpkt.sll.SLL(type=4 * is_outgoing, ethtype=p.get_ethertype(data), data=data)
        return p.build_frame(header, time=time, link_type=113)
    return p.build_frame(p.build_ethernet(data), time=time)


def build_gateway_frames(packets, side, link="sll2", drops_inside=False):
    """Each packet enters on its sender's side, and leaves on the other."""
    frames = []
    for time, is_from_client, is_lost, data in packets:
        sides = [(data, 2), (translate_packet(data, is_from_client, side), 3)]
        ingress, egress = sides if is_from_client else sides[::-1]
        time -= 0 if is_from_client else 1000 * side.delay_us
        frames.append(build_link_frame(ingress[0], time, link, ingress[1], False))
        if not (is_lost and drops_inside):
            forwarded = set_ttl(egress[0], 64 - side.hop_count)
            frames.append(build_link_frame(forwarded, time + 1000 * side.delay_us, link, egress[1], True))
    return sorted(frames, key=lambda frame: frame.time)


def read_single_flow(frames):
    capture, flows = read_flows(p.build_pcapng(frames))
    assert (capture.connections, len(flows)) == (1, 1)
    return flows[0]


def get_compared_metrics(flow):
    metrics = Metrics(flow)
    return [metrics[name] for name in COMPARED_METRICS] + [round(metrics["min_rtt_ms"] or 0)]


def assert_equals_single_copy(flow, packets):
    frames = [p.build_frame(p.build_ethernet(data), time=time) for time, _, _, data in packets]
    assert get_compared_metrics(flow) == get_compared_metrics(read_single_flow(frames))


@pytest.mark.parametrize("side", TRANSLATIONS.values(), ids=list(TRANSLATIONS))
@pytest.mark.parametrize("link", ["sll2", "sll", "ethernet"])
@pytest.mark.parametrize("handshake", [True, False], ids=["handshake", "mid-stream"])
@pytest.mark.parametrize(("ip_ids", "timestamps"), [("counted", False), ("zero", True), ("none", True)])
def test_translated_connection_counts_once(side, link, handshake, ip_ids, timestamps):
    packets = simulate_packets(handshake=handshake, ip_ids=ip_ids, timestamps=timestamps)
    flow = read_single_flow(build_gateway_frames(packets, side, link))
    assert_equals_single_copy(flow, packets)
    assert "translated_copy" in get_findings(flow)
    assert Metrics(flow)["interface_drop_packets"] == 0


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ip_id": 777}, "addresses and ports"),
        ({"client_seq": 10**9, "server_seq": 2 * 10**9}, "addresses and ports and sequence numbers"),
    ],
)
def test_nat_that_rewrites_further_fields_is_detected_by_the_syn(changes, expected):
    packets = simulate_packets()
    flow = read_single_flow(build_gateway_frames(packets, replace(TRANSLATIONS["snat"], **changes)))
    assert_equals_single_copy(flow, packets)
    assert Metrics(flow)["translated_fields"] == expected


@pytest.mark.parametrize("ip_ids", ["counted", "none"])
@pytest.mark.parametrize("handshake", [True, False])
def test_redirect_with_each_direction_on_another_side_is_one_connection(ip_ids, handshake):
    packets = simulate_packets(handshake=handshake, ip_ids=ip_ids)
    frames = [
        p.build_frame(
            p.build_ethernet(translate_packet(data, True, TRANSLATIONS["dnat"]) if is_from_client else data), time=time
        )
        for time, is_from_client, _, data in packets
    ]
    assert_equals_single_copy(read_single_flow(frames), packets)


@pytest.mark.parametrize("side", [TRANSLATIONS["snat"], CaptureSide()], ids=["nat", "router"])
@pytest.mark.parametrize(
    ("link", "names"),
    [("sll2", ["ifindex 2", "ifindex 3"]), ("sll", ["the incoming interface", "the outgoing interface"])],
)
def test_drop_between_interfaces_is_located(side, link, names):
    packets = simulate_packets()
    flow = read_single_flow(build_gateway_frames(packets, side, link, drops_inside=True))
    assert_equals_single_copy(flow, packets)
    metrics = Metrics(flow)
    assert [metrics["drop_after_interface"], metrics["drop_before_interface"]] == names
    assert metrics["interface_drop_packets"] == 2
    assert "dropped_between_interfaces" in get_findings(flow)


def test_tunnelled_copy_counts_once():
    packets, frames = simulate_packets(), []
    for time, _, _, data in packets:
        frames.append(build_link_frame(data, time, "sll2", 2, False))
        frames.append(build_link_frame(p.build_vxlan(p.build_ethernet(data)), time + 3000, "sll2", 3, True))
    assert_equals_single_copy(read_single_flow(frames), packets)


@pytest.mark.parametrize("is_merged_first", [True, False], ids=["tso", "gro"])
@pytest.mark.parametrize("ip_ids", ["counted", "none"])
def test_offload_copies_are_no_retransmissions(is_merged_first, ip_ids):
    setup = TimelineSetup(ip_ids=ip_ids, timestamps=False)
    merged = simulate_capture(TRANSFER.replace(" split", ""), setup)
    frames = [frame._replace(time=frame.time + (-2000 if is_merged_first else 200_000)) for _, frame in merged]
    frames += [frame._replace(interface=1) for _, frame in simulate_capture(TRANSFER, setup)]
    metrics = Metrics(read_single_flow(sorted(frames, key=lambda frame: frame.time)))
    assert [metrics[name] for name in ("bytes", "resends", "out_of_order_segments")] == [15000, 2, 0]


def test_reused_nat_port_belongs_to_the_new_connection():
    packets = simulate_packets()
    other_client = CaptureSide(client_address=9, client_seq=10**8, server_seq=10**8)
    later = [
        (time + 10**10, side, lost, translate_packet(data, side, other_client)) for time, side, lost, data in packets
    ]
    frames = build_gateway_frames(packets, CaptureSide(client_address=50))
    frames += build_gateway_frames(later, CaptureSide(client_address=41))
    capture, flows = read_flows(p.build_pcapng(frames))
    assert capture.connections == 2
    assert sorted((flow.src_host, flow.bytes) for flow in flows) == [("10.0.0.1", 15000), ("10.0.0.10", 15000)]


def test_simulated_clients_with_a_fixed_isn_stay_separate():
    packets = [
        (frame.time, line.side == ">", False, frame.data[14:])
        for line, frame in simulate_capture(TRANSFER, TimelineSetup(origin=0))
    ]
    assert read_flows(p.build_pcapng(build_gateway_frames(packets, CaptureSide(client_address=50))))[0].connections == 2


def test_port_scan_with_one_isn_keeps_its_connections():
    syns = [p.build_ip(p.build_tcp(dport=port, seq=RANDOM_ISN, ack=0, flags=SYN), ip_id=port) for port in (80, 81, 82)]
    answer = p.build_tcp(sport=80, dport=40000, ack=RANDOM_ISN + 1, flags=SYN | ACK)
    packets = [*syns, p.build_ip(answer, src=p.SERVER, dst=p.CLIENT)]
    frames = [p.build_frame(p.build_ethernet(ip), time=p.START_TIME_NS + 10_000 * n) for n, ip in enumerate(packets)]
    capture, flows = read_flows(p.build_pcap(frames))
    assert capture.connections == 3
    assert [flow.entry.copies for flow in flows] == [None] * 3


def test_mid_stream_translation_discards_the_connection_that_earlier_copies_opened():
    packets = simulate_packets(handshake=False)
    frames = build_gateway_frames(packets, CaptureSide(client_address=50, client_port=7, delay_us=55))
    assert read_single_flow(frames[6:]).bytes == 9000


@pytest.mark.parametrize(
    ("server", "ttl", "rtt_us", "expected"),
    [
        ("8.8.8.8", 64, 200, True),
        ("8.8.8.8", 57, 200, False),
        ("8.8.8.8", 64, 30_000, False),
        (p.SERVER, 64, 200, False),
    ],
)
def test_local_proxy_needs_a_public_address_that_answers_at_once(server, ttl, rtt_us, expected):
    syn_ack = p.build_tcp(sport=80, dport=40000, seq=1999, ack=1000, flags=SYN | ACK)
    packets = [
        (0, p.build_ip(p.build_tcp(seq=999, ack=0, flags=SYN), dst=server)),
        (rtt_us, p.build_ip(syn_ack, src=server, dst=p.CLIENT, ttl=ttl)),
        (rtt_us + 40, p.build_ip(p.build_tcp(b"request"), dst=server)),
    ]
    frames = [p.build_frame(p.build_ethernet(ip), time=p.START_TIME_NS + 1000 * time_us) for time_us, ip in packets]
    assert ("local_proxy" in get_findings(read_single_flow(frames))) is expected


@pytest.mark.parametrize("handshake", [True, False], ids=["handshake", "mid-stream"])
def test_concurrent_translated_connections_each_count_once(handshake):
    rng, frames, count = Random(1), [], 40
    for index in range(count):
        client = CaptureSide(client_port=index, client_seq=rng.getrandbits(32), server_seq=rng.getrandbits(32))
        shift_ns = rng.randrange(10**6)
        packets = [
            (time + shift_ns, is_from_client, is_lost, translate_packet(data, is_from_client, client))
            for time, is_from_client, is_lost, data in simulate_packets(handshake=handshake)
        ]
        frames += build_gateway_frames(packets, CaptureSide(client_address=50, client_port=1000, delay_us=40))
    capture, flows = read_flows(p.build_pcapng(sorted(frames, key=lambda frame: frame.time)))
    assert (capture.connections, capture.duplicates) == (count, len(frames) // 2)
    assert [(flow.bytes, Metrics(flow)["resends"]) for flow in flows] == [(15000, 2)] * count
