"""Builds a capture from a packet timeline, at any point on the path, and analyses it as a user would.

    0.000 > 1:1001 lost
    0.001 > 1001:2001
    0.041 < ack 1 sack 1001:2001    => duplicate_ack

Times are at the sender: send time for `>`, arrival time for `<`. The RTT is 40 ms and the MSS 1000. A handshake ends
just before time 0. `=>` lists the expected events of the packet; `check_timeline` asserts exactly those.

| `1:1001`, `seq 1`, `ack 1`, `sack 1:9 11:19`, `win 0` | header fields; by default the side's latest |
| `syn`, `fin`, `rst`, `psh`, `ece`, `cwr`, `ae`, `ce`, `mptcp` | flags, the ECN mark, and an MPTCP option |
| `isn 5`, `id 5`, `vlan 5` | the side's ISN, IP ID counter or VLAN from here on |
| `lost`, `late 0.005` | loss or extra delay, applied between `middle` and `receiver` |
| `missed` | it arrives, but the capture drops it |
| `split` | the range is sent as full segments, back to back |
"""

import io
import math
from dataclasses import dataclass, field, replace
from itertools import product
from random import Random
from types import SimpleNamespace

import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.capture import flags
from tcpforensics.metrics import Metrics
from tcpforensics.pipeline.scan import find_largest_flows
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.timeseries import packets, sender_series
from tcpforensics.tracking.event_kinds import EVENT_NAMES
from tests import packets as p

MSS = 1000
ONE_WAY_DELAY_S = 0.020
IMPAIRMENT_OFFSET_S = 0.015  # from the sender
# Delay from the sender to the capture point, for `>` and for `<`. The course's lab captures after the sender's netem.
CAPTURE_POINTS = {"sender": (0.0, 0.0), "middle": (0.01, 0.01), "receiver": (0.02, 0.02), "lab": (0.02, 0.0)}
HANDSHAKE = "-0.041 > syn\n-0.001 < syn ack 1\n-0.001 > ack 1\n"
FLAGS = {name: getattr(flags, name.upper()) for name in ("syn", "fin", "rst", "psh", "ece", "cwr", "ae")}
NUMERIC_FIELDS = ("seq", "ack", "win", "isn", "id", "vlan")
UNCHECKED_EVENTS = {"capture_duplicate", "acked_out_of_order"}
RULES = RuleSet()


@dataclass(frozen=True)
class TimelineSetup:
    at: str = "sender"
    timestamps: bool = True
    ip_ids: str = "counted"  # or zero, random, or none as in IPv6
    sack: bool = True
    scale: int | None = 0
    mss: int = MSS
    handshake: bool = True
    ecn: bool = False
    tick: float = 0.001  # of the timestamps
    echoes_acks: bool = True  # RFC 1323 stacks echo only data
    origin: int = 1_000_000  # of sequence numbers and timestamps
    snap: int | None = None
    only: str = "<>"
    mirror: dict | None = None  # if set, each frame is duplicated with these changes: mac, vlan, ttl, interface
    clock: object = None  # maps true time to capture timestamp


def parametrize_setups(points=tuple(CAPTURE_POINTS), timestamps=(True, False), ip_ids=("counted", "zero", "none")):
    """Parametrize a test's `setup` with each combination of `points`, `timestamps` and `ip_ids`."""
    cases = [
        pytest.param(
            {"at": at, "timestamps": has_timestamps, "ip_ids": ids},
            id=f"{at}-{'ts' if has_timestamps else 'no_ts'}-{ids}",
        )
        for at, has_timestamps, ids in product(points, timestamps, ip_ids)
    ]
    return pytest.mark.parametrize("setup", cases)


@dataclass
class TimelineLine:
    text: str
    time: float
    side: str
    expected: list
    words: set = field(default_factory=set)
    numbers: dict = field(default_factory=dict)
    sacks: list = field(default_factory=list)
    length: int = 0
    late: float = 0.0

    @property
    def send_time(self):
        return self.time if self.side == ">" else self.time - ONE_WAY_DELAY_S - self.late

    @property
    def arrival_time(self):
        return self.send_time + ONE_WAY_DELAY_S + self.late

    def get_capture_time(self, capture_point):
        """Return the time at `capture_point`, or None if the packet is not captured there."""
        delay_s = (
            CAPTURE_POINTS[capture_point][0] if self.side == ">" else ONE_WAY_DELAY_S - CAPTURE_POINTS[capture_point][1]
        )
        past_impairment = delay_s > (IMPAIRMENT_OFFSET_S if self.side == ">" else ONE_WAY_DELAY_S - IMPAIRMENT_OFFSET_S)
        if "missed" in self.words or ("lost" in self.words and past_impairment):
            return None
        return self.send_time + delay_s + self.late * past_impairment


def parse_timeline(text):
    for raw_line in filter(str.strip, text.splitlines()):
        packet, _, expected = raw_line.partition("=>")
        time, side, *words = packet.split()
        line, rest = TimelineLine(" ".join(packet.split()), float(time), side, expected.split()), iter(words)
        for word in rest:
            if word in NUMERIC_FIELDS:
                line.numbers[word] = int(next(rest))
            elif word == "late":
                line.late = float(next(rest))
            elif ":" in word and "sack" in line.words:
                line.sacks.append(tuple(map(int, word.split(":"))))
            elif ":" in word:
                start, end = map(int, word.split(":"))
                line.numbers["seq"], line.length = start, end - start
            else:
                assert word in {*FLAGS, "sack", "ce", "mptcp", "lost", "missed", "split"}, word
                line.words.add(word)
        yield from _split_segments(line) if "split" in line.words else [line]


def _split_segments(line):
    for index, offset in enumerate(range(0, line.length, MSS)):
        numbers = line.numbers | {"seq": line.numbers["seq"] + offset}
        yield replace(line, time=line.time + index * 1e-5, numbers=numbers, length=min(MSS, line.length - offset))


class TimelineHost:
    """A simulated endpoint that supplies the header fields that a line omits."""

    def __init__(self, side, setup):
        self.side, self.setup, self.random = side, setup, Random(side)
        self.fields = {"seq": 1, "ack": 1, "win": 60000, "isn": setup.origin, "id": 100, "vlan": 0}
        self.ts_recent_time = -0.1  # send time of the packet whose TSval is echoed

    def get_tsval(self, time):
        return self.setup.origin + 500 * (self.side == "<") + math.floor(time / self.setup.tick + 1e-6)

    def receive_packet(self, line, seq):
        """Update TS.Recent (RFC 7323 §4.3)."""
        if seq <= self.fields["ack"] and (line.length or "syn" in line.words or self.setup.echoes_acks):
            self.ts_recent_time = max(self.ts_recent_time, line.send_time)

    def send_packet(self, line):
        """Return the relative sequence number, TCP header and IP ID for `line`."""
        syn, fields = "syn" in line.words, self.fields | line.numbers
        seq = line.numbers.get("seq", 0 if syn else fields["seq"])
        acks, base = "ack" in line.numbers or not syn, self.peer.fields["isn"]
        ports = (40000, 80) if self.side == ">" else (80, 40000)
        header = p.build_tcp(
            line.length,
            sport=ports[0],
            dport=ports[1],
            seq=fields["isn"] + seq,
            ack=(base + fields["ack"]) * acks,
            flags=sum(FLAGS.get(word, 0) for word in line.words) | flags.ACK * acks,
            window=fields["win"],
            options=self.build_options(line, acks, base),
        )
        end = seq + line.length + syn + ("fin" in line.words)
        segments = 1 if line.length < 2 * MSS else -(-line.length // MSS)
        self.fields = fields | {"seq": end if syn else max(end, self.fields["seq"]), "id": fields["id"] + segments}
        return seq, header, {"counted": fields["id"], "random": self.random.getrandbits(16)}.get(self.setup.ip_ids, 0)

    def build_options(self, line, acks, base):
        setup, options = self.setup, b""
        if "syn" in line.words:
            options += p.build_mss(setup.mss + 12 * setup.timestamps) + p.SACK_PERMITTED * setup.sack
            options += b"" if setup.scale is None else p.build_window_scale(setup.scale)
        if setup.timestamps:
            options += p.build_timestamps(
                self.get_tsval(line.send_time), self.peer.get_tsval(self.ts_recent_time) * acks
            )
        if line.sacks and setup.sack:
            options += p.build_sack(*((base + left, base + right) for left, right in line.sacks))
        return options + p.build_option(30, b"\x20\x01\0\0\0\1") * ("mptcp" in line.words)


def _build_frame(line, header, ip_id, time, setup, vlan=0, ttl=64, mac=1, interface=0):
    hosts = (p.CLIENT6, p.SERVER6) if setup.ip_ids == "none" else (p.CLIENT, p.SERVER)
    src, dst = hosts if line.side == ">" else hosts[::-1]
    packet = p.build_ip(header, src=src, dst=dst, ip_id=ip_id, ttl=ttl, ecn=3 * ("ce" in line.words))
    data = p.build_ethernet(packet, vlans=[vlan] if vlan else [], source=bytes([2, 0, 0, 0, 1, mac]))
    timestamp = p.START_TIME_NS + 1000 * round(1e6 * (setup.clock(time) if setup.clock else time))
    return p.build_frame(data, time=timestamp, snaplen=setup.snap, interface=interface)


def simulate_capture(text, setup):
    """Return (line, frame) for each captured packet, in capture order."""
    handshake = HANDSHAKE.replace("> syn", "> syn ece cwr").replace("< syn", "< syn ece") if setup.ecn else HANDSHAKE
    lines = list(parse_timeline(handshake * setup.handshake + text))
    hosts = {side: TimelineHost(side, setup) for side in "<>"}
    hosts["<"].peer, hosts[">"].peer = hosts[">"], hosts["<"]
    schedule = [(round(line.send_time, 7), index, False) for index, line in enumerate(lines)]
    schedule += [
        (round(line.arrival_time, 7), index, True) for index, line in enumerate(lines) if "lost" not in line.words
    ]
    seqs, records = {}, []
    for _, index, is_arrival in sorted(schedule):
        line, host = lines[index], hosts[lines[index].side]
        if is_arrival:
            host.peer.receive_packet(line, seqs[index])
            continue
        seqs[index], header, ip_id = host.send_packet(line)
        if (time := line.get_capture_time(setup.at)) is None or line.side not in setup.only:
            continue
        records.append(
            (round(time, 7), index, line, _build_frame(line, header, ip_id, time, setup, host.fields["vlan"]))
        )
        if setup.mirror is not None:
            copy = _build_frame(line, header, ip_id, time + 2e-6, setup, **setup.mirror)
            records.append((round(time + 2e-6, 7), index, replace(line, expected=[]), copy))
    return [(line, frame) for _, _, line, frame in sorted(records, key=lambda each: each[:2])]


class TimelineReplay:
    """An analysed timeline. `flow` is the first flow sent by `>`; `replay["name"]` is one of its metrics."""

    def __init__(self, text, window_scale=None, **setup):
        self.lines, frames = zip(*simulate_capture(text, TimelineSetup(**setup)), strict=True)
        self.capture, self.flows = read_flows(p.build_pcapng(frames), window_scale=window_scale)
        first = min(self.flows, key=lambda flow: flow.stream)
        self.flow = first if first.src_port == 40000 else first.get_reverse_flow()
        self.metrics = Metrics(self.flow)
        self.events = get_events(self.capture)

    def __getitem__(self, name):
        return self.metrics[name]

    def get_metrics(self, *names):
        return tuple(self.metrics[name] for name in names)

    def find_frame(self, prefix):
        """Return the number of the first frame whose line starts with `prefix`."""
        return next(number for number, line in enumerate(self.lines, 1) if line.text.startswith(prefix))

    def find_events(self, name):
        return [event for event in self.events if event.name == name]

    @property
    def findings(self):
        return get_findings(self.flow)

    @property
    def series(self):
        return sender_series.build_state_series(self.flow)


def check_timeline(text, **setup):
    replay = TimelineReplay(text, **setup)
    actual = sorted((event.frame, event.name) for event in replay.events if event.name not in UNCHECKED_EVENTS)
    expected = sorted((number, name) for number, line in enumerate(replay.lines, 1) for name in line.expected)
    mismatches = [
        f"{replay.lines[frame - 1].text}: unexpected {name}" for frame, name in actual if (frame, name) not in expected
    ]
    mismatches += [
        f"{replay.lines[frame - 1].text}: no {name}" for frame, name in expected if (frame, name) not in actual
    ]
    assert actual == expected, "; ".join(mismatches)
    return replay


def read_flows(source, **query):
    """Return the capture and all its flows, largest first. `source` is a path or a file's bytes."""
    return find_largest_flows(
        [io.BytesIO(source) if isinstance(source, bytes) else source], Query(**query), count=10_000
    )


def get_events(capture, flow=None):
    columns = {name: column.tolist() for name, column in packets.get_events(capture, flow).items()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [
        SimpleNamespace(**row | {"frame": int(row["frame"]), "name": EVENT_NAMES[int(row["kind"])]}) for row in rows
    ]


def get_findings(flow):
    return {finding.rule for finding in RULES.diagnose_flow(flow).findings}
