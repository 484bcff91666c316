"""Replays a capture through `CaptureWatcher` at its own pace, on a simulated clock."""

from collections import deque

from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import ACK, FIN, SYN
from tcpforensics.capture.live_input import POLL_INTERVAL_S, LiveInput
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest
from tcpforensics.pipeline.watch import CaptureWatcher
from tcpforensics.rule_engine.rules import RuleSet
from tests import packets as p

RULES = RuleSet()
PCAP_HEADER_BYTES = 24
REQUEST = b"GET / HTTP/1.1\r\nHost: shop.example\r\n\r\n"
RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


class ReplayInput(LiveInput):
    """`chunks` holds (seconds, bytes). The input stays open until the time `end`."""

    def __init__(self, chunks, end):
        super().__init__("replay")
        self.time, self._chunks, self._end = 0.0, deque(chunks), end

    def get_time(self):
        return self.time

    def poll_data(self, buffer):
        if not self._chunks and self.time >= self._end:
            return 0
        if not self._chunks or self._chunks[0][0] > self.time + POLL_INTERVAL_S:
            self.time += POLL_INTERVAL_S
            return None
        time, data = self._chunks.popleft()
        if len(data) > len(buffer):
            self._chunks.appendleft((time, data[len(buffer) :]))
        self.time, count = max(self.time, time), min(len(data), len(buffer))
        buffer[:count] = data[:count]
        return count


class LiveReplay:
    """`alerts` holds (seconds, event, cause) of each alert, and `result` the final report."""

    def __init__(self, frames, end=0.0, query=None, chunks=None):
        self.alerts, self.conclusions, self.replacements, self.warnings = [], [], [], []
        self._source = ReplayInput(chunks or split_capture(frames), end)
        watcher = CaptureWatcher(self._source, RULES, self._on_update, self.warnings.append)
        self.result = watcher.run("-", AnalysisRequest(query or Query()))

    def _on_update(self, update):
        self.alerts += [(self._source.time, alert.event, alert.conclusion.cause) for alert in update.alerts]
        self.replacements += [alert.replaced_by for alert in update.alerts if alert.event == "ended"]
        self.conclusions += [alert.conclusion for alert in update.alerts]

    @property
    def events(self):
        return [alert[1:] for alert in self.alerts]


def split_capture(frames):
    frames = sorted(frames, key=lambda frame: frame.time)
    records = (((frame.time - frames[0].time) / 1e9, p.build_pcap([frame])[PCAP_HEADER_BYTES:]) for frame in frames)
    return [(0.0, p.build_pcap(frames[:1])[:PCAP_HEADER_BYTES]), *records]


def build_timed_frame(time, packet):
    return p.build_frame(p.build_ethernet(packet), time=p.START_TIME_NS + round(time * 1e9))


def build_http_exchange(start, wait_s=0.01, port=40000, closes=True):
    """Return the frames of one HTTP request, answered after `wait_s`, or never if that is None."""
    end, request_end, response_end = start + 0.022 + (wait_s or 0), 1 + len(REQUEST), 1 + len(RESPONSE)
    rows = [
        (start, True, SYN, 0, 0, b""),
        (start + 0.01, False, SYN | ACK, 0, 1, b""),
        (start + 0.011, True, ACK, 1, 1, REQUEST),
        (start + 0.021, False, ACK, 1, request_end, b""),
        (end, False, ACK, 1, request_end, RESPONSE),
        (end + 0.001, True, ACK, request_end, response_end, b""),
        (end + 0.002, True, FIN | ACK, request_end, response_end, b""),
        (end + 0.012, False, FIN | ACK, response_end, request_end + 1, b""),
        (end + 0.013, True, ACK, request_end + 1, response_end + 1, b""),
    ]
    frames = []
    for index, (time, is_client, flags, seq, ack, payload) in enumerate(
        rows[: 4 if wait_s is None else 9 if closes else 6]
    ):
        ports = {"sport": port, "dport": 80} if is_client else {"sport": 80, "dport": port}
        hosts = {} if is_client else {"src": p.SERVER, "dst": p.CLIENT}
        segment = p.build_tcp(payload, seq=seq, ack=ack, flags=flags, **ports)
        frames.append(build_timed_frame(time, p.build_ip(segment, ip_id=index + 1, **hosts)))
    return frames


def build_http_exchanges(waits, interval_s=1.0):
    exchanges = (build_http_exchange(index * interval_s, wait_s, 40000 + index) for index, wait_s in enumerate(waits))
    return sorted(frame for frames in exchanges for frame in frames)


def build_dns_query(time, name="shop.example", identifier=1):
    query = p.dpkt.dns.DNS(id=identifier, qd=[p.dpkt.dns.DNS.Q(name=name)])
    return build_timed_frame(time, p.build_ip(p.build_udp(bytes(query), dport=53), dst="10.0.0.53", ip_id=identifier))
