import io
import struct

import pytest

from tcpforensics.analysis.query import Query
from tcpforensics.capture.flags import SYN
from tcpforensics.tools.annotate import annotator
from tcpforensics.tools.frame_selection import select_frames
from tests import packets as p
from tests.commands import PACKET_LOSS_PCAP, SAMPLES, build_upload, build_uploads, get_error_line, run_cli, run_csv
from tests.live_replay import build_dns_query, build_http_exchange, build_http_exchanges, build_timed_frame
from tests.tools.wireshark import read_field_values, require_tshark

PART3 = SAMPLES / "lab" / "part3.pcap.gz"


def run_annotate(capture, *arguments):
    is_piped = isinstance(capture, bytes)
    return run_cli(
        "annotate", "-" if is_piped else capture, "-o", "-", *arguments, stdin=capture if is_piped else None
    ).stdout_bytes


def read_packets(capture):
    return [(record.time, record.original_length, record.data, record.link_type) for record in p.read_records(capture)]


def read_comments(capture):
    return {frame: record.comments for frame, record in enumerate(p.read_records(capture), 1) if record.comments}


def test_packet_data_lengths_and_timestamps_are_preserved():
    assert read_packets(run_annotate(PACKET_LOSS_PCAP)) == read_packets(PACKET_LOSS_PCAP)


def test_stdin_and_file_give_identical_output():
    assert run_annotate(PART3.read_bytes()) == run_annotate(PART3)


def test_each_event_and_the_verdict_is_a_comment():
    frame_comments = read_comments(run_annotate(PACKET_LOSS_PCAP))
    assert any(text.startswith("tcpforensics: verdict packet_loss for 10.13.") for text in frame_comments[1])
    for event in run_csv("events", PACKET_LOSS_PCAP):
        assert any(text.startswith(f"tcpforensics: {event['event']}: ") for text in frame_comments[int(event["frame"])])


def test_preserves_other_protocols_and_comments_and_is_idempotent():
    udp_frame = p.build_frame(p.build_ethernet(p.build_ip(p.build_udp(b"query", dport=53))), comments=["mine"])
    annotated_once = run_annotate(p.build_pcapng([udp_frame, *build_upload(100)]))
    assert read_comments(annotated_once)[1][0] == "mine"
    assert run_annotate(annotated_once) == annotated_once


@pytest.mark.parametrize(("sizes", "frames"), [((100,), 4), ((100, 200, 300), 8)], ids=["shrunk", "grown"])
def test_file_resized_between_passes_copies_common_prefix(tmp_path, sizes, frames):
    path, copy = tmp_path / "live.pcap", io.BytesIO()
    path.write_bytes(build_uploads(100, 200))
    selection = select_frames([path], Query(), lambda flow: None)
    path.write_bytes(build_uploads(*sizes))
    assert selection.copy_frames(copy, [(2, "early"), (7, "late")]) == frames // 4
    assert read_packets(copy.getvalue()) == read_packets(build_uploads(100, 200))[:frames]


def test_output_is_independent_of_event_batch_size(monkeypatch):
    expected = run_annotate(PACKET_LOSS_PCAP)
    monkeypatch.setattr(annotator, "BATCH_EVENTS", 3)
    assert run_annotate(PACKET_LOSS_PCAP) == expected


def test_filter_options_extract_selected_frames():
    capture = build_uploads(100, 200, 300)
    assert read_packets(run_annotate(capture, "--stream", 1)) == read_packets(capture)[4:8]
    assert read_packets(run_annotate(capture, "--from", 1.5)) == read_packets(capture)[8:]


def test_comments_use_output_frame_numbers():
    extracted = run_annotate(PART3, "--stream", 1)
    assert len(read_packets(extracted)) < len(read_packets(PART3))
    assert read_comments(extracted) == read_comments(run_annotate(extracted))


@require_tshark()
def test_tshark_shows_the_comments(tmp_path):
    run_cli("annotate", PACKET_LOSS_PCAP, "-o", tmp_path / "out.pcapng")
    tshark_comments = dict(read_field_values(tmp_path / "out.pcapng", "frame.comment"))
    assert tshark_comments == {
        str(frame): ",".join(texts) for frame, texts in read_comments(tmp_path / "out.pcapng").items()
    }


@pytest.mark.parametrize(
    ("output", "words", "cause"), [("in.pcap", [], "is an input"), ("out", ["--stream", 7], "no connection")]
)
def test_input_error_writes_no_output(tmp_path, output, words, cause):
    (tmp_path / "in.pcap").write_bytes(PACKET_LOSS_PCAP.read_bytes())
    assert cause in get_error_line("annotate", tmp_path / "in.pcap", "-o", tmp_path / output, *words)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [PACKET_LOSS_PCAP.read_bytes()]


def test_conclusion_is_a_comment_on_the_frames_that_it_cites():
    comments = read_comments(run_annotate(p.build_pcap(build_http_exchange(0, 2))))
    assert comments[3][0].startswith("tcpforensics: conclusion slow_answer (warning): shop.example (10.0.0.2:80) was")
    assert comments[5][0].startswith("tcpforensics: evidence for conclusion slow_answer")


def test_evidence_holds_only_the_faulty_connections_lookups_and_icmp_errors():
    syn = p.build_ip(p.build_tcp(sport=45000, dport=81, flags=SYN))
    prohibited = p.build_ip(b"\x03\x0d" + bytes(6) + bytes(syn), src="10.0.0.254", dst=p.CLIENT, protocol=1)
    evidence = [
        *build_http_exchange(1, 2, port=41000),
        build_timed_frame(1.5, syn),
        build_timed_frame(1.51, prohibited),
        build_dns_query(0.5),
        build_dns_query(2.5, identifier=2),
    ]
    others = [*build_http_exchanges([0.01] * 5), build_dns_query(1.7, "other.example", 3)]
    output = run_annotate(p.build_pcap(sorted(evidence + others)), "--evidence")
    assert read_packets(output) == read_packets(p.build_pcap(sorted(evidence)))


def test_evidence_about_a_whole_service_holds_all_of_its_connections():
    exchanges = build_http_exchanges([0.001] * 20, 0.04)
    slowed = [frame._replace(time=p.START_TIME_NS + 30 * (frame.time - p.START_TIME_NS)) for frame in exchanges]
    output = run_annotate(p.build_pcap(slowed), "--evidence")
    assert b"conclusion no_connection_reuse" in output
    assert len(read_packets(output)) == len(slowed)


def test_evidence_of_a_healthy_capture_is_an_error(tmp_path):
    (tmp_path / "in.pcap").write_bytes(p.build_pcap(build_http_exchange(0)))
    assert "nothing went wrong" in get_error_line(
        "annotate", tmp_path / "in.pcap", "--evidence", "-o", tmp_path / "out"
    )


@pytest.mark.parametrize("existing_mode", [None, 0o644])
def test_output_is_no_more_readable_than_the_input(tmp_path, existing_mode):
    source, output = tmp_path / "in.pcap", tmp_path / "out.pcapng"
    source.write_bytes(build_uploads(100))
    source.chmod(0o600)
    if existing_mode:
        output.touch(existing_mode)
    run_cli("annotate", source, "-o", output)
    assert output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("order", "<>")
def test_keys_and_names_are_kept_only_with_all_packets(order):
    secrets = p.build_block(10, struct.pack(order + "II", 0x544C534B, 8) + b"TLS keys", order=order)
    names = p.build_block(4, struct.pack(order + "HH", 1, 12) + b"\n\0\0\2example\0" + bytes(4), order=order)
    packets = b"".join(p.build_packet_block(frame, order=order) for frame in build_upload(100))
    capture = p.build_section_block(order) + secrets + p.build_interface_block(order=order) + packets + names
    whole, filtered = run_annotate(capture), run_annotate(capture, "--stream", 0)
    assert (whole.count(secrets), whole.count(names)) == (1, 1)
    assert whole.index(secrets) < whole.index(build_upload(100)[0].data)
    assert (filtered.count(secrets), filtered.count(names)) == (0, 0)


@require_tshark()
def test_big_endian_nflog_remains_readable(tmp_path):
    packet = bytes(p.build_ip(p.build_tcp(flags=SYN)))
    frame = p.build_frame(b"\x02\0\0\0" + struct.pack(">HH", 4 + len(packet), 9) + packet, link_type=239)
    (tmp_path / "out.pcapng").write_bytes(run_annotate(p.build_pcapng([frame], order=">")))
    assert dict(read_field_values(tmp_path / "out.pcapng", "tcp.dstport")) == {"1": "80"}
