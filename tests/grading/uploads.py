"""Small captures with known answers, and a rubric for them."""

from tests import packets as p
from tests.timeline import TimelineSetup, simulate_capture

# The RTTs are 40, 48 and 48 ms, so EstimatedRTT is 40, 41 and 41.875 ms. The handshake starts at -0.041 s.
UPLOAD_TIMELINE = """
    0.000 > 1:501
    0.001 > 501:1501
    0.001 > 1501:2501
    0.040 < ack 501
    0.041 > 2501:3501
    0.049 < ack 2501
    0.100 < ack 3501
"""
FORM_RUBRIC = b"""
require_form = true
graphs = []
[[criterion]]
id = "upload"
essential = true
measured = "bytes"
at_least = 3000
[[answer]]
id = "rtts"
title = "RTTs"
measured = "first_segments"
column = "rtt_ms"
[[question]]
id = "rtt"
title = "RTT {row}"
measured = "first_segments"
column = "estimated_rtt_ms"
rows = 3
points = 3
within = 0.01
accept = [{ within = 1, credit = 0.5, say = "Close." }]
[[question]]
id = "rate"
title = "Throughput"
measured = "throughput_bps"
within = "0.01 * expected"
[[question]]
id = "sack"
title = "SACK?"
measured = "sack"
"""
RIGHT_ANSWERS = {"rtt.1": "40", "rtt.2": "41", "rtt.3": "41.875", "rate": "280000", "sack": "yes"}


def build_frames(timeline, **setup):
    return [frame for _, frame in simulate_capture(timeline, TimelineSetup(**setup))]


def build_capture(timeline, **setup):
    return p.build_pcap(build_frames(timeline, **setup))


def build_form(answers):
    return "".join(f"{row_id},Text,,{text}\n" for row_id, text in {"id": "answer", **answers}.items()).encode()


UPLOAD, SHORT_UPLOAD = build_capture(UPLOAD_TIMELINE), build_capture("0.000 > 1:501\n0.040 < ack 501")
