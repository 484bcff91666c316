"""Cached sample flows for the graph tests."""

import io
from functools import cache

from tcpforensics.analysis.query import Query
from tcpforensics.pipeline.scan import find_largest_flows
from tests import packets as p
from tests.commands import PACKET_LOSS_PCAP, SAMPLES, build_uploads


def build_one_way_capture(with_data):
    frames = p.read_records(PACKET_LOSS_PCAP)
    source = slice(26, 30)
    sender = max(frames, key=lambda frame: frame.original_length).data[source]
    return p.build_pcap(frame for frame in frames if (frame.data[source] == sender) == with_data)


SYNTHETIC_CAPTURES = {
    "four packets": lambda: build_uploads(300),
    "data only": lambda: build_one_way_capture(True),
    "acks only": lambda: build_one_way_capture(False),
}


@cache
def load_flows(name, flow_count=1):
    source = (
        io.BytesIO(SYNTHETIC_CAPTURES[name]()) if name in SYNTHETIC_CAPTURES else next(SAMPLES.glob(f"{name}.pcap*"))
    )
    return find_largest_flows([source], Query(), flow_count)
