"""Incidents in which an established connection is closed, reset or ignored."""

import socket
import time
from contextlib import suppress

from benchmarks.incidents.backend import Backend, Handler
from benchmarks.incidents.case import NETWORK_CAUSES, RESET, RETRANSMISSION, Case, Check, register_scenario
from benchmarks.incidents.clients import build_api_paths, fetch_path, open_connection, run_curl
from benchmarks.incidents.host import SYN_MATCH
from benchmarks.incidents.lab import CLIENT_SUBNET, Lab
from benchmarks.incidents.link import Channel
from benchmarks.incidents.services import create_static_file, start_nginx


@register_scenario
def record_closed_early_server_crash(lab: Lab) -> Case:
    lab.start_network()

    def close_without_response(handler: Handler) -> None:
        time.sleep(0.05)
        handler.close_connection = True

    paths = build_api_paths(lab, 1)
    directives = "proxy_intercept_errors on; error_page 502 = @close; location @close { return 444; }"
    start_nginx(lab, directives=directives).routes[paths[0]] = close_without_response
    lab.start_capture()
    run_curl(lab, paths, "--retry 2 --retry-delay 1 --retry-all-errors", expected_status=(52, 56))
    return Case(
        "The worker dies on a request, and the server closes with no response. curl tries 3 times and fails each time.",
        ["closed_early"],
        [Check(f"tcp.srcport=={lab.port} && tcp.flags.fin==1", 3)],
        also=["no_answer"],
        excluded=[*NETWORK_CAUSES, "middlebox_reset"],
        side=["server"],
    )


@register_scenario
def record_closed_early_upload_reset(lab: Lab) -> Case:
    lab.tls = False
    lab.start_network(uplink=Channel(4e6, 300_000))
    limit = lab.rng.randint(200_000, 400_000)

    class AbortingHandler(Handler):
        def do_PUT(self) -> None:
            self.rfile.read(limit)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            socket.close(self.connection.detach())
            self.close_connection = True

    Backend(lab.server, lab.port, AbortingHandler)
    path = create_static_file(lab, "upload.bin", 2_000_000)
    lab.start_capture()
    run_curl(lab, ["/api/upload"], f"-H Expect: -T {path}", expected_status=(55, 56))
    return Case(
        f"The server aborts after {limit // 1000} kB of a 2 MB upload, and its kernel resets the connection.",
        ["closed_early"],
        [Check(f"tcp.srcport=={lab.port} && {RESET}")],
        also=["bottleneck_bandwidth", "bufferbloat"],
        excluded=["middlebox_reset", "packet_loss"],
        side=["server"],
    )


@register_scenario
def record_middlebox_reset(lab: Lab) -> Case:
    lab.start_network(Channel(5e6, 300_000))
    start_nginx(lab)
    create_static_file(lab, "installer.bin", 2_000_000)
    limit = lab.rng.randint(100, 300)
    lab.router.add_firewall_rules("forward", f"meta l4proto tcp quota over {limit} kbytes reject with tcp reset")
    lab.start_capture("client", "middle")
    run_curl(lab, ["/static/installer.bin"], expected_status=(56, 18))
    return Case(
        f"A firewall resets both ends after {limit} kB of a download. Its RSTs have a higher TTL than the"
        " server's packets.",
        ["middlebox_reset"],
        [Check(f"tcp.srcport=={lab.port} && {RESET}")],
        also=["closed_early"],
        excluded=["packet_loss", "slow_answer"],
        side=["path"],
    )


def run_idle_connection(lab: Lab, action: str, *capture_points: str) -> int:
    """Reuse a connection after its conntrack entry expired; `action` handles its packets. Return the idle time."""
    lab.start_network()
    start_nginx(lab)
    lab.router.add_firewall_rules("forward", "ct state established accept", f"{SYN_MATCH} accept", action)
    lab.router.set_sysctl("netfilter.nf_conntrack_tcp_timeout_established", 20)
    lab.router.set_sysctl("netfilter.nf_conntrack_tcp_loose", 0)
    idle_s = lab.rng.randint(31, 38)
    lab.start_capture(*capture_points)
    connection = open_connection(lab, timeout_s=9)
    for path in build_api_paths(lab, 3):
        fetch_path(connection, path)
    time.sleep(idle_s)
    with suppress(OSError):
        fetch_path(connection, "/api/orders")
        raise RuntimeError(f"the connection survived {idle_s} s of idle time")
    connection.close()
    fetch_path(open_connection(lab), "/api/orders")
    return idle_s


@register_scenario
def record_idle_connection_dropped(lab: Lab) -> Case:
    idle_s = run_idle_connection(lab, "drop", "client", "middle")
    return Case(
        f"A stateful firewall expires a pooled connection during {idle_s} s of idle time. The next request is"
        " retransmitted until the client's 9 s timeout; a new connection then works at once.",
        ["idle_connection_dropped"],
        [Check(RETRANSMISSION, 4)],
        also=["timeouts"],
        excluded=["slow_answer", "mtu_black_hole", "packet_loss"],
        side=["path"],
        lost_s=9,
    )


@register_scenario
def record_ignored_by_host_filter(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.start_capture("server")
    connection = open_connection(lab, timeout_s=7)
    for path in build_api_paths(lab, 6):
        fetch_path(connection, path)
    time.sleep(0.2)
    lab.server.add_firewall_rules("input", f"{lab.family} saddr {lab.get_address(CLIENT_SUBNET, 10)} drop")
    with suppress(TimeoutError):
        fetch_path(connection, "/api/orders")
    return Case(
        "The server's own firewall bans the client in mid-connection. The capture on the server shows a request arrive"
        " again and again with no ACK.",
        ["ignored_by_host"],
        [Check(f"tcp.dstport=={lab.port} && {RETRANSMISSION}", 4)],
        also=["timeouts", "no_answer"],
        excluded=["packet_loss", "mtu_black_hole", "slow_answer"],
        side=["server"],
    )
