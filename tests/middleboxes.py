"""Rewrites a testbed capture to simulate a capture point behind a middlebox, with a different clock."""

from random import Random

from benchmarks import impairments, pcap

MSS, WINDOW_SCALE, SACK_PERMITTED = 2, 3, 4


def rewrite_frames(records, edit_frame):
    """`edit_frame(frame, headers)` modifies a bytearray in place."""
    result = []
    for record in records:
        frame = bytearray(record.frame)
        edit_frame(frame, pcap.parse_headers(record.frame))
        result.append(record._replace(frame=pcap.update_ip_checksum(frame)))
    return result


def add_to_field(frame, offset, size, delta):
    frame[offset : offset + size] = ((int.from_bytes(frame[offset : offset + size]) + delta) % 256**size).to_bytes(size)


def skew_clock(records, seconds=-4321.5, ppm=180):
    start = records[0].micros
    return [r._replace(micros=r.micros + round(seconds * 1e6 + (r.micros - start) * ppm * 1e-6)) for r in records]


def translate_ports(records):
    def edit_frame(frame, headers):
        for index, port in enumerate(headers.ports):
            if port > 10_000:
                frame[headers.tcp_offset + 2 * index : headers.tcp_offset + 2 * index + 2] = (
                    port * 7 % 9973 + 20_000
                ).to_bytes(2)

    return rewrite_frames(records, edit_frame)


def shift_counters(records, kind):
    """Add a per-endpoint offset to sequence numbers (`kind` "seq") or TCP timestamps (`kind` "clock")."""

    def edit_frame(frame, _):
        for offset, ((_, ports), counter_kind) in list(
            impairments._find_serial_fields(pcap.PcapRecord(0, 0, bytes(frame)))
        ):
            if counter_kind == kind:
                add_to_field(frame, offset, 4, (ports[0] * 3 + ports[1]) * 2_654_435_761)

    return rewrite_frames(records, edit_frame)


def randomize_ip_ids(records):
    random = Random(1)

    def edit_frame(frame, headers):
        if headers.ip_id:
            frame[18:20] = random.randbytes(2)

    return rewrite_frames(records, edit_frame)


def set_syn_option(records, kind, value):
    """Set option `kind` of each SYN to `value`. None replaces the option with NOPs."""

    def edit_frame(frame, headers):
        offset = headers.tcp_offset + 20
        while headers.flags & pcap.SYN and offset < headers.payload_offset:
            length = 1 if frame[offset] == 1 else frame[offset + 1]
            if frame[offset] == kind:
                frame[offset : offset + length] = b"\x01" * length if value is None else bytes([kind, length]) + value
            offset += length

    return rewrite_frames(records, edit_frame)


def apply_nat(records):
    return translate_ports(impairments.change_addresses(records))


def apply_firewall(records):
    return randomize_ip_ids(shift_counters(apply_nat(records), "seq"))


def apply_scrubber(records):
    return shift_counters(apply_firewall(records), "clock")
