"""Builds a capture of whole connections from a timeline, and returns its conclusions.

    0.000 > syn
    0.040 < syn
    0.040 > GET
    0.080 < ack
    1.500 < OK

Times are as captured. `>` is from the client and `<` from the server. Each packet acknowledges all that the other side
has sent, and continues its own side's sequence numbers.

| `120`, `GET` | that many zero bytes; a payload from `PAYLOADS` |
| `syn`, `fin`, `rst`, `ack` | flags |
| `again` | retransmits the side's oldest unacknowledged segment |
| `lost` | the peer never gets it, so does not acknowledge it |
| `skip 1400` | that many bytes were lost before the capture point |
| `ttl 50`, `win 0`, `scale 7`, `raw_ack 9` | header fields |
| `icmp 13` | a router's "destination unreachable" with that code, quoting the client's packet |
| `query NAME`, `answer NAME`, `rcode 3` | DNS with the server; an answer holds `SERVER` |
"""

import io
import ipaddress
from dataclasses import dataclass, field
from operator import attrgetter

import dpkt

from tcpforensics.analysis.query import Query
from tcpforensics.capture import flags
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.rule_engine.rules import RuleSet
from tests import packets as p

CLIENT, SERVER, ROUTER = "10.0.0.1", "10.0.0.2", "10.0.0.254"
RULES = RuleSet()
AT_CLIENT = "0 > syn\n0.04 < syn\n0.04 > ack\n"
AT_SERVER = "0 > syn\n0 < syn\n0.04 > ack\n"
VALUE_KEYS = ("skip", "scale", "ttl", "win", "raw_ack", "icmp", "rcode", "query", "answer")


def build_record(content_type, body):
    return bytes([content_type, 3, 3]) + len(body).to_bytes(2) + body


def build_hello(handshake_type, middle, extensions):
    encoded = b"".join(kind.to_bytes(2) + len(data).to_bytes(2) + data for kind, data in extensions)
    body = b"\x03\x03" + bytes(33) + middle + len(encoded).to_bytes(2) + encoded
    return build_record(22, bytes([handshake_type]) + len(body).to_bytes(3) + body)


def build_client_hello(name):
    server_name = (len(name) + 3).to_bytes(2) + b"\0" + len(name).to_bytes(2) + name
    return build_hello(1, b"\0\x02\x13\x01\x01\0", [(21, bytes(40)), (0, server_name)])


PAYLOADS = {
    "GET": b"GET /orders?token=secret HTTP/1.1\r\nHost: shop.example:8080\r\n\r\n",
    "POST": b"POST /orders HTTP/1.1\r\nHost: shop.example\r\nContent-Length: 900\r\n\r\n",
    "EXPECT": b"POST /orders HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 900\r\n\r\n",
    "CONTINUE": b"HTTP/1.1 100 Continue\r\n\r\n",
    "OK": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    "HEAD_OF_5000": b"HTTP/1.1 200 OK\r\nContent-Length: 5000\r\n\r\n",
    "ERROR": b"HTTP/1.1 503 Unavailable\r\nContent-Length: 0\r\n\r\n",
    "CLIENT_HELLO": build_client_hello(b"shop.example"),
    "SERVER_HELLO": build_hello(2, b"\x13\x01\0", []) + build_record(23, bytes(700)),
    "FINISHED": build_record(20, b"\1") + build_record(23, bytes(69)),
    "TICKET": build_record(23, bytes(282)),
    "SETTINGS": build_record(23, bytes(66)),
    "SETTINGS_ACK": build_record(23, bytes(26)),
    "TLS_REQUEST": build_record(23, bytes(130)),
    "TLS_RESPONSE": build_record(23, bytes(900)),
    "UNKNOWN_CA": build_record(21, b"\x02\x30"),
    "ENCRYPTED_ALERT": build_record(23, bytes(19)),
}


@dataclass
class Endpoint:
    address: str
    port: int
    ttl: int
    isn: int
    next_seq: int = 1
    received_seq: int = 1  # by the peer
    acked_seq: int = 1
    segments: dict = field(default_factory=dict)


def build_frames(text, *, start=0.0, client=CLIENT, server=SERVER, client_port=40000, port=80, snaplen=None):
    ends = {">": Endpoint(client, client_port, 64, 1000), "<": Endpoint(server, port, 57, 900_000)}
    frames = []
    for line in filter(str.strip, text.splitlines()):
        time, direction, *words = line.split()
        own, peer = ends[direction], ends["<" if direction == ">" else ">"]
        values = {key: words.pop(words.index(key) + 1) for key in VALUE_KEYS if key in words}
        if "icmp" in values:
            packet = _build_icmp_error(ends[">"], ends["<"], int(values["icmp"]))
        elif "query" in values or "answer" in values:
            packet = _build_dns(own, peer, values)
        else:
            packet = _build_segment(own, peer, words, values, is_client=direction == ">")
        time_ns = p.START_TIME_NS + round((start + float(time)) * 1e9)
        frames.append(p.build_frame(p.build_ethernet(packet), time=time_ns, snaplen=snaplen))
    return frames


def analyze_frames(*connections, rules=RULES, connection_listeners=(), **request):
    capture = p.build_pcap(sorted((frame for frames in connections for frame in frames), key=attrgetter("time")))
    request = AnalysisRequest(Query(transactions=True), **request)
    return CaptureAnalyzer("", request, rules, (), connection_listeners).run([io.BytesIO(capture)])


def get_conclusions(text, **options):
    return analyze_frames(build_frames(text, **options)).conclusions


def list_alarms(conclusions):
    return [(conclusion.cause, conclusion.kind) for conclusion in conclusions if conclusion.is_alarm]


def _build_segment(own, peer, words, values, is_client):
    own.next_seq += int(values.get("skip", 0))
    seq, options = own.next_seq, b""
    payload = b"".join(PAYLOADS.get(word) or bytes(int(word)) for word in words if word in PAYLOADS or word.isdigit())
    bits = (
        flags.ACK | flags.PSH * (0 < len(payload) < 1400) | flags.FIN * ("fin" in words) | flags.RST * ("rst" in words)
    )
    if "syn" in words:
        seq, bits, options = 0, flags.SYN | flags.ACK * (not is_client), p.build_mss(1400)
        options += p.build_window_scale(int(values["scale"])) if "scale" in values else b""
    elif "again" in words:
        seq = max(start for start in own.segments if start <= own.acked_seq)
        payload = own.segments[seq]
    elif "keep_alive" in words:
        seq -= 1
    elif payload or "fin" in words:
        own.segments[seq] = payload
        own.next_seq += len(payload) + ("fin" in words)
    if seq == own.received_seq and "lost" not in words:
        own.received_seq += len(payload) + ("fin" in words)
    peer.acked_seq = peer.received_seq
    ack = peer.isn + int(values.get("raw_ack", peer.received_seq))
    window = int(values.get("win", 65535))
    ports = {"sport": own.port, "dport": peer.port}
    segment = p.build_tcp(payload, **ports, seq=own.isn + seq, ack=ack, flags=bits, window=window, options=options)
    return p.build_ip(segment, src=own.address, dst=peer.address, ip_id=0, ttl=int(values.get("ttl", own.ttl)))


def _build_icmp_error(client, server, code):
    quoted = p.build_ip(p.build_tcp(sport=client.port, dport=server.port), src=client.address, dst=server.address)
    return p.build_ip(bytes([3, code]) + bytes(6) + bytes(quoted)[:28], src=ROUTER, dst=client.address, protocol=1)


def _build_dns(own, peer, values):
    name = values.get("query") or values["answer"]
    message = dpkt.dns.DNS(id=len(name), qd=[dpkt.dns.DNS.Q(name=name)])
    if "answer" in values:
        message.qr, message.rcode = dpkt.dns.DNS_R, int(values.get("rcode", 0))
        message.an = [] if message.rcode else [dpkt.dns.DNS.RR(name=name, ip=ipaddress.ip_address(SERVER).packed)]
    datagram = dpkt.udp.UDP(sport=own.port, dport=peer.port, ulen=8 + len(message), data=bytes(message))
    return p.build_ip(datagram, src=own.address, dst=peer.address)
