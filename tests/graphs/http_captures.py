"""Builds captures of HTTP requests, refused connects and DNS lookups, as seen at the client with an RTT of 20 ms."""

import io
from operator import attrgetter

import dpkt

from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tcpforensics.graphs.activities import ActivityCollector
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.rule_engine.rules import RuleSet
from tests import packets as p

RTT_S = 0.02
HOST_NAME = "shop.example"
REQUEST = f"GET /cart HTTP/1.1\r\nHost: {HOST_NAME}\r\n\r\n".encode()
RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 200\r\n\r\n" + bytes(200)


def _build_frame(time, payload, from_client, **fields):
    addresses = {} if from_client else {"src": p.SERVER, "dst": p.CLIENT}
    packet = p.build_ip(payload, ip_id=0, **addresses, **fields)
    return p.build_frame(p.build_ethernet(packet), time=p.START_TIME_NS + round(time * p.NS_PER_SECOND))


def _build_segments(port, *segments):
    """Each of `segments` is (time, from_client, seq, ack, flags, payload)."""
    for time, from_client, seq, ack, flags, payload in segments:
        sport, dport = (port, 80) if from_client else (80, port)
        yield _build_frame(
            time, p.build_tcp(payload, sport=sport, dport=dport, seq=seq, ack=ack, flags=flags), from_client
        )


def build_request(start, port, server_s=0.01):
    """One connection with one request. With `server_s` None, the client gives up after 5 s."""
    sent, client_end = start + RTT_S, 1 + len(REQUEST)
    segments = [
        (start, True, 0, 0, SYN, b""),
        (sent, False, 0, 1, SYN | ACK, b""),
        (sent, True, 1, 1, ACK, b""),
        (sent, True, 1, 1, ACK, REQUEST),
        (sent + RTT_S, False, 1, client_end, ACK, b""),
    ]
    if server_s is None:
        return list(_build_segments(port, *segments, (sent + 5, True, client_end, 1, FIN | ACK, b"")))
    answered = sent + RTT_S + server_s
    segments += [
        (answered, False, 1, client_end, ACK, RESPONSE),
        (answered, True, client_end, 1 + len(RESPONSE), ACK, b""),
    ]
    return list(_build_segments(port, *segments))


def build_refused_connect(start, port):
    return list(_build_segments(port, (start, True, 0, 0, SYN, b""), (start + RTT_S, False, 0, 1, RST | ACK, b"")))


def build_unanswered_connect(start, port):
    return list(_build_segments(port, *((start + delay, True, 0, 0, SYN, b"") for delay in (0, 1, 3))))


def build_lookup(start, duration, response_code=0, name=HOST_NAME):
    query = dpkt.dns.DNS(id=7, qd=[dpkt.dns.DNS.Q(name=name)])
    answers = [] if response_code else [dpkt.dns.DNS.RR(name=name, ip=bytes([10, 0, 0, 2]))]
    response = dpkt.dns.DNS(id=7, qd=query.qd, an=answers, op=dpkt.dns.DNS_RD | 0x8000 | response_code)
    datagrams = (start, query, 5000, 53), (start + duration, response, 53, 5000)
    return [
        _build_frame(
            time, dpkt.udp.UDP(sport=sport, dport=dport, ulen=8 + len(message), data=bytes(message)), dport == 53
        )
        for time, message, sport, dport in datagrams
    ]


def build_capture(*frame_lists):
    return p.build_pcap(sorted((frame for frames in frame_lists for frame in frames), key=attrgetter("time")))


def build_requests(*server_times):
    """Return a capture of one connection every 100 ms, each answered after one of `server_times`."""
    return build_capture(*(build_request(index / 10, 40000 + index, time) for index, time in enumerate(server_times)))


def collect_activities(capture):
    collector, request = ActivityCollector(), AnalysisRequest(Query(transactions=True))
    analyzer = CaptureAnalyzer("-", request, RuleSet(), (), [collector.add_connection], [collector.add_lookup])
    return collector, analyzer.run([io.BytesIO(capture)])
