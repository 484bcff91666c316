"""Event and packet counters, including every statistic of `tcptrace -l -r -W` that is not obsolete."""

from operator import attrgetter, methodcaller

from tcpforensics.metrics.count_values import (
    SampleStatistics,
    count_resets,
    count_retransmissions,
    count_truncated_option_packets,
    get_flight_statistics,
    get_max_rwnd_bytes,
    get_mean_rwnd_bytes,
    get_mean_segment_bytes,
    get_min_rwnd_bytes,
    get_min_segment_bytes,
    get_retransmission_delays,
    get_rtt_statistics,
)
from tcpforensics.metrics.groups import COUNTS
from tcpforensics.metrics.registry import Getter
from tcpforensics.tracking import event_kinds
from tcpforensics.tracking.timing import RunningStatistics

OWN_EVENTS = {
    "fast_resends": (event_kinds.FAST_RETRANSMIT, "Segments retransmitted on the evidence of ACKs."),
    "timeout_resends": (event_kinds.RTO_RETRANSMIT, "Segments retransmitted when the RTO expired."),
    "after_timeout_resends": (event_kinds.POST_RTO_RETRANSMIT, "Retransmissions after the first of an RTO recovery."),
    "tail_probe_resends": (event_kinds.TAIL_LOSS_PROBE, "Tail loss probes that retransmitted data."),
    "syn_resends": (event_kinds.SYN_RETRANSMIT, "SYNs or SYN-ACKs that the sender retransmitted."),
    "path_mtu_resends": (event_kinds.PATH_MTU_RETRANSMIT, "Retransmissions in smaller segments after ICMP; no loss."),
    "unknown_resends": (event_kinds.UNKNOWN_RETRANSMIT, "Retransmissions whose trigger the capture cannot show."),
    "out_of_order_segments": (event_kinds.OUT_OF_ORDER, "First transmissions captured after later ones."),
    "window_full_segments": (event_kinds.WINDOW_FULL, "Segments that reached the edge of the receive window."),
    "zero_window_probes": (event_kinds.ZERO_WINDOW_PROBE, "Zero window probes from the sender."),
    "keep_alives": (event_kinds.KEEP_ALIVE, "Keep-alives from the sender."),
    "ecn_marks": (event_kinds.ECN_MARK, "Packets captured with a congestion mark."),
    "ecn_responses": (event_kinds.ECN_CWR, "Packets in which the sender signals a reduced cwnd (CWR)."),
    "icmp_too_big": (event_kinds.ICMP_TOO_BIG, "ICMP messages reporting that a packet of the flow was too big."),
    "capture_duplicates": (event_kinds.CAPTURE_DUPLICATE, "Duplicate frames made by the capture, which are ignored."),
}
PEER_EVENTS = {
    "duplicate_acks": (event_kinds.DUPLICATE_ACK, "Duplicate ACKs from the receiver."),
    "zero_windows": (event_kinds.ZERO_WINDOW, "ACKs in which the receiver's window is zero."),
    "window_updates": (event_kinds.WINDOW_UPDATE, "ACKs that only change the receiver's window."),
    "ecn_echoes": (event_kinds.ECN_ECHO, "ACKs that report a congestion mark."),
}
OWN_COUNTERS = {
    "packets": ("packets", "Packets in this direction."),
    "ack_packets": ("acks", "Packets with the ACK flag."),
    "pure_acks": ("pure_acks", "Packets that carry only an ACK."),
    "sack_packets": ("sacks", "Packets with SACK blocks."),
    "dsack_packets": ("dsacks", "Packets with a DSACK."),
    "max_sack_blocks": ("max_sack_blocks", "The most SACK blocks in one packet."),
    "syn_packets": ("syns", "Packets with SYN."),
    "fin_packets": ("fins", "Packets with FIN."),
    "reset_packets": ("resets", "Packets with RST."),
    "urgent_packets": ("urg_packets", "Packets with URG."),
    "pushed_packets": ("psh_packets", "Data packets with PSH."),
    "data_packets": ("data_packets", "Packets with data, retransmissions included."),
    "sent_bytes": ("data_bytes", "The payload of all data packets, retransmissions included."),
    "truncated_packets": ("truncated_packets", "Data packets that the snap length truncated."),
    "truncated_bytes": ("truncated_bytes", "The payload that the snap length removed."),
    "max_segment_bytes": ("max_payload", "The largest payload in one frame."),
}

for _method, _table in (("count_own_events", OWN_EVENTS), ("count_peer_events", PEER_EVENTS)):
    for _name, (_kind, _description) in _table.items():
        COUNTS.add_metric(_name, int, methodcaller(_method, _kind), _description)
for _name, (_field, _description) in OWN_COUNTERS.items():
    COUNTS.add_metric(_name, int, f"track.counters.{_field}", _description)
COUNTS.add_metric("max_idle_s", float, "track.counters.max_idle_s", "The longest time between two packets.")


def _add_sender_counter(name: str, attribute: str, description: str) -> None:
    get_count = attrgetter(attribute)
    COUNTS.add_metric(name, int, lambda flow: get_count(flow.track.sender) if flow.track.sender else 0, description)


def _add_statistics(name: str, get_samples: Getter[RunningStatistics | None], subject: str, *prefixes: str) -> None:
    """Add the metric `<prefix>_<name>` for each of `prefixes`. If `name` ends in `_ms`, samples are in seconds."""
    statistics = SampleStatistics(get_samples, 1000.0 if name.endswith("_ms") else 1.0)
    for prefix in prefixes:
        compute = getattr(statistics, f"compute_{prefix}")
        COUNTS.add_metric(f"{prefix}_{name}", float | None, compute, f"The {STATISTICS[prefix]} {subject}.")


STATISTICS = {"min": "minimum", "mean": "mean", "max": "maximum", "stdev": "standard deviation of the"}


COUNTS.add_function("resends", int, count_retransmissions)
_add_sender_counter("resent_bytes", "retransmitted_bytes", "The payload of all retransmissions.")
_add_sender_counter("needless_resends", "spurious.spurious_segments", "Retransmissions of data that had arrived.")
_add_sender_counter("max_resends", "max_attempt_count", "The most retransmissions of one segment.")
_add_statistics("resend_delay_ms", get_retransmission_delays, "time from a segment to its retransmission", *STATISTICS)
_add_sender_counter("triple_duplicate_acks", "triple_dupack_count", "Runs of three or more duplicate ACKs.")


COUNTS.add_function("resets", int, count_resets)
COUNTS.add_metric("offloaded_frames", int, "track.mss_estimator.offloaded_frames", "Multi-segment frames (TSO, GRO).")
COUNTS.add_function("options_cut_packets", int, count_truncated_option_packets)
COUNTS.add_function("min_segment_bytes", int | None, get_min_segment_bytes)
COUNTS.add_function("mean_segment_bytes", float | None, get_mean_segment_bytes)
COUNTS.add_function("min_rwnd_bytes", int | None, get_min_rwnd_bytes)
COUNTS.add_function("mean_rwnd_bytes", float | None, get_mean_rwnd_bytes)
COUNTS.add_function("max_rwnd_bytes", int | None, get_max_rwnd_bytes)
_add_statistics("flight_bytes", get_flight_statistics, "data in flight just after a send", "min", "mean", "max")
_add_sender_counter("rtt_samples", "rtt.stats.count", "RTT samples, by Karn's rule and by timestamps.")
_add_statistics("rtt_ms", get_rtt_statistics, "RTT", "mean", "stdev")
