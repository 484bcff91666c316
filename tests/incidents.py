"""A capture with several incidents, for tests of the commands."""

from operator import attrgetter

from tests import packets as p
from tests.dialogue import AT_CLIENT, build_frames

TLS_HANDSHAKE = AT_CLIENT + "0.04 > CLIENT_HELLO\n0.08 < SERVER_HELLO\n0.08 > FINISHED\n"


def build_capture(*connections):
    return p.build_pcap(sorted((frame for frames in connections for frame in frames), key=attrgetter("time")))


def build_incidents(client="10.0.0.1", server="10.0.0.2", resolver="10.0.0.53", far_client="10.9.0.1", name="db.test"):
    """Streams: 0 quick HTTP after a slow lookup of `name`; 1 a slow answer; 2 TLS; 3 refused; 4 rejected by ICMP.

    The first frame is at 2023-11-14 22:13:20 UTC.
    The ICMP error follows within microseconds, or the clock would count as coarse.
    """
    ends = {"client": client, "server": server}
    exchanges = "0.04 > GET\n0.09 < OK\n0.2 > GET\n0.26 < ERROR\n0.26 > ack"
    return build_capture(
        build_frames(f"0 > query {name}\n1.5 < answer {name}", client=client, server=resolver, port=53),
        build_frames(AT_CLIENT + exchanges, start=1.51, **ends),
        build_frames(AT_CLIENT + "0.04 > GET\n0.08 < ack\n3.08 < OK", start=10, client=far_client, server=server),
        build_frames(TLS_HANDSHAKE + "0.09 > TLS_REQUEST\n0.16 < TLS_RESPONSE", start=20, port=443, **ends),
        build_frames("0 > syn\n0.04 < rst\n1 > syn\n1.04 < rst", start=30, port=22, **ends),
        build_frames("0 > syn\n0.000037 < icmp 13", start=40, port=5432, **ends),
        build_frames(f"0 > query x.{name}\n0.01 < answer x.{name} rcode 3", start=50, port=53, **ends),
    )


INCIDENTS = build_incidents()
