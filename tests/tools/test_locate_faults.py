"""Each scenario lists (time, packet, capture points that see it). A is at the client, and B is 10 ms further on."""

import pytest

from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tests import packets as p
from tests.commands import run_cli, run_json

DELAY_S = 0.01
MSS = p.build_mss(1460)


def build_client(time, flags=ACK, seq=1, ack=1, size=0, points="AB", port=40000):
    options = MSS * bool(flags & SYN)
    segment = p.build_tcp(
        size, sport=port, seq=port + seq, ack=(5000 + ack) * bool(flags & ACK), flags=flags, options=options
    )
    return {"A": time, "B": time + DELAY_S}, p.build_ip(segment, ip_id=round(time * 1000)), points


def build_server(time, flags=ACK, seq=1, ack=1, size=0, points="AB", port=40000):
    options = MSS * bool(flags & SYN)
    segment = p.build_tcp(size, sport=80, dport=port, seq=5000 + seq, ack=port + ack, flags=flags, options=options)
    return (
        {"B": time, "A": time + DELAY_S},
        p.build_ip(segment, src=p.SERVER, dst=p.CLIENT, ip_id=round(time * 1000)),
        points,
    )


def build_request(time, port=40000):
    return [
        build_client(time, SYN, seq=0, port=port),
        build_server(time + 0.011, SYN | ACK, seq=0, port=port),
        build_client(time + 0.022, size=100, port=port),
        build_server(time + 0.033, ack=101, port=port),
    ]


def write_captures(directory, packets, clock_offset_s=100):
    for point, offset in (("A", 0), ("B", clock_offset_s)):
        frames = [
            p.build_frame(p.build_ethernet(packet), time=p.START_TIME_NS + round((times[point] + offset) * 1e9))
            for times, packet, points in packets
            if point in points
        ]
        (directory / point).write_bytes(p.build_pcap(sorted(frames)))
    return directory / "A", directory / "B"


def find_faults(directory, packets):
    faults = run_json("locate", *write_captures(directory, packets))["faults"]
    return [(fault["kind"], fault["seen_in"], fault["frames"], fault["certain"]) for fault in faults]


LATER_TRAFFIC = build_request(20, port=41000)
RESPONSE = [build_server(0.04, ack=101, size=300), build_client(0.051, seq=101, ack=301)]
LARGE_LOSSES = [build_server(time, seq=301, ack=101, size=1460, points="B") for time in (0.1, 0.4, 1, 2.2)]
RECOVERY = [build_server(4, seq=301, ack=101, size=1460), build_client(4.011, seq=101, ack=1761)]
LATE_FIN = [build_client(5, FIN | ACK, seq=101, ack=301), build_server(5.011, seq=1761, ack=102)]


@pytest.mark.parametrize(
    ("packets", "expected"),
    [
        (build_request(0), []),
        ([build_client(0, SYN, seq=0, points="A"), *build_request(1)], [("lost_syn", "A", [1], True)]),
        (
            [build_client(0, SYN, seq=0), build_server(0.011, SYN | ACK, seq=0, points="B"), *build_request(1)],
            [("lost_syn_ack", "B", [2], True)],
        ),
        ([build_client(0, SYN, seq=0, points="A"), *build_request(0)[1:]], []),
        (
            [*build_request(0), *(build_client(time, SYN, seq=0, points="A", port=42000) for time in (1, 2))],
            [("lost_syn", "A", [5, 6], True)],
        ),
        ([*build_request(0), build_server(1, RST | ACK, ack=101, points="A")], [("injected_reset", "A", [5], True)]),
        ([*build_request(0), build_server(1, RST | ACK, ack=101, points="B")], [("lost_reset", "B", [5], True)]),
        ([*build_request(0), build_server(1, RST | ACK, ack=101)], []),
        ([*build_request(0), *RESPONSE, *LARGE_LOSSES, *LATE_FIN], [("size_dependent_loss", "B", [7, 8, 9, 10], True)]),
        ([*build_request(0), *RESPONSE, *LARGE_LOSSES], [("size_dependent_loss", "B", [7, 8, 9, 10], False)]),
        (
            [*build_request(0), *RESPONSE, *LARGE_LOSSES, *RECOVERY],
            [],
        ),
    ],
    ids=[
        "healthy", "lost SYN", "lost SYN-ACK", "uncaptured SYN", "blocked connect", "injected reset", "lost reset",
        "reset in both", "black hole", "black hole or outage", "outage",
    ],
)  # fmt: skip
def test_path_fault_is_located(tmp_path, packets, expected):
    assert find_faults(tmp_path, [*packets, *LATER_TRAFFIC]) == expected


def test_reset_after_the_other_capture_ends_is_uncertain(tmp_path):
    packets = [*build_request(0), build_server(30, RST | ACK, ack=101, points="A")]
    assert find_faults(tmp_path, packets) == [("injected_reset", "A", [5], False)]


def test_text_states_the_sizes(tmp_path):
    paths = write_captures(tmp_path, [*build_request(0), *RESPONSE, *LARGE_LOSSES, *LATE_FIN])
    text = " ".join(run_cli("locate", *paths).stdout.split())
    assert (
        "every segment of 1,460 bytes of data or more was lost on the way from B to A (4 in all), and none over 300"
        in text
    )


@pytest.mark.parametrize("output_format", ["text", "json"])
def test_anonymized_output_has_no_address_or_file_name(tmp_path, monkeypatch, output_format):
    monkeypatch.setenv("TCPFORENSICS_ANONYMIZE_KEY", "k" * 16)
    paths = write_captures(tmp_path, [build_client(0, SYN, seq=0, points="A"), *build_request(1)])
    output = run_cli("locate", *paths, "--anonymize", "--format", output_format).output
    assert "syn" in output.lower()
    assert not any(text in output for text in ("10.0.0.", tmp_path.name, "address"))
