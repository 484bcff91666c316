"""Known faults in their less common direction or phase, and more healthy traffic that resembles a fault."""

import socket
import ssl
import threading
import time
from contextlib import suppress
from functools import partial

from benchmarks.incidents.backend import Backend, Handler, build_payload
from benchmarks.incidents.case import NETWORK_CAUSES, RESET, Case, Check, register_scenario
from benchmarks.incidents.clients import (
    build_api_paths,
    build_curl_command,
    fetch_path,
    open_connection,
    run_concurrently,
    run_curl,
)
from benchmarks.incidents.lab import Lab
from benchmarks.incidents.link import Channel
from benchmarks.incidents.scenarios_production import HAS_DATA, connect_socket, start_server
from benchmarks.incidents.services import create_static_file, start_dnsmasq, start_nginx


def serve_echo(connection: socket.socket) -> None:
    while data := connection.recv(4000):
        connection.sendall(data)


@register_scenario
def record_expect_continue_ignored(lab: Lab) -> Case:
    lab.tls = False
    lab.start_network()

    class SilentHandler(Handler):
        def handle_expect_100(self) -> bool:
            return True

    Backend(lab.server, lab.port, SilentHandler)
    path = create_static_file(lab, "body.json", 9000)
    lab.start_capture()
    run_curl(lab, build_api_paths(lab, 3), f"-H Expect:100-continue --data-binary @{path}")
    what = "curl waits 1 s for a '100 Continue' before each of 3 bodies, and the server never sends one."
    return Case(what, ["slow_client"], HAS_DATA, excluded=NETWORK_CAUSES, lost_s=3)


@register_scenario
def record_nagle_client(lab: Lab) -> Case:
    lab.rtt_s = lab.rng.uniform(0.002, 0.01)
    lab.start_network()

    def serve_connection(connection: socket.socket) -> None:
        while connection.recv(304, socket.MSG_WAITALL):
            connection.sendall(build_payload(200))

    start_server(lab, 9090, serve_connection)
    lab.start_capture()
    with connect_socket(lab, 9090) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
        for _ in range(60):
            connection.sendall((300).to_bytes(4))
            connection.sendall(build_payload(300))
            connection.recv(1000)
    what = "An RPC client writes each length and body separately, so each body waits for a delayed ACK."
    return Case(what, ["nagle_delayed_ack"], HAS_DATA, also=["round_trips"], side=["client"])


@register_scenario
def record_upload_black_hole(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.router.add_firewall_rules("forward", "iifname lan0 meta length > 1400 drop")
    path = create_static_file(lab, "photo.jpg", 60_000)
    lab.start_capture()
    run_curl(lab, ["/api/upload"], f"-m 7 -H Expect: --data-binary @{path}", expected_status=(28, 35))
    what = "A tunnel silently drops the client's packets over 1400 bytes, and its upload times out after 7 s."
    also = ["timeouts", "closed_early"]
    return Case(what, ["mtu_black_hole"], HAS_DATA, also=also, excluded=["slow_answer"], side=["path"])


@register_scenario
def record_idle_connection_reset(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.start_capture("client", "middle")
    connection = open_connection(lab)
    fetch_path(connection, "/api/first")
    time.sleep(lab.rng.uniform(31, 36))
    lab.router.add_firewall_rules("forward", "meta l4proto tcp reject with tcp reset")
    with suppress(OSError):
        fetch_path(connection, "/api/second")
    what = "A load balancer forgets an idle connection, and answers the next request with a reset."
    also = ["middlebox_reset", "closed_early"]
    return Case(what, ["idle_connection_dropped"], [Check(RESET)], also=also, side=["path"])


@register_scenario
def record_keep_alive_timeout(lab: Lab) -> Case:
    lab.start_network()
    start_server(lab, 7000, serve_echo)
    lab.start_capture("client", "middle")
    connection = connect_socket(lab, 7000)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 2), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    connection.sendall(build_payload(100))
    connection.recv(1000)
    time.sleep(2.5)
    lab.router.add_firewall_rules("forward", "meta l4proto tcp drop")
    with suppress(OSError):
        connection.recv(1000)
    what = "The peer vanishes. Four TCP keep-alives go unanswered, and the client's kernel resets the connection."
    return Case(what, ["timeouts", "idle_connection_dropped"], [Check(RESET)], side=["path"])


@register_scenario
def record_route_withdrawn(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.start_capture("client", "middle")
    connection = open_connection(lab, timeout_s=5)
    fetch_path(connection, "/api/first")
    lab.router.add_firewall_rules("forward", "meta l4proto tcp reject with icmpx type host-unreachable")
    with suppress(OSError):
        fetch_path(connection, "/api/second")
    connection.close()
    what = "A router begins to answer an open connection's packets with ICMP 'host unreachable'."
    return Case(what, ["rejected_by_icmp"], [Check("icmp || icmpv6")], also=["timeouts"], side=["path"])


@register_scenario
def record_slow_tls_handshake(lab: Lab) -> Case:
    lab.tls = True
    lab.start_network()
    context, delay_s = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), lab.rng.uniform(1.5, 3)
    context.load_cert_chain(lab.asset_directory / "tls.crt", lab.asset_directory / "tls.key")

    def serve_connection(connection: socket.socket) -> None:
        time.sleep(delay_s)
        with context.wrap_socket(connection, server_side=True) as session:
            session.recv(4000)
            session.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n" + build_payload(900))

    start_server(lab, lab.port, serve_connection)
    lab.start_capture()
    run_curl(lab, ["/api/a"])
    what = f"An overloaded TLS terminator takes {delay_s:.1f} s to answer the ClientHello."
    return Case(what, ["slow_answer"], HAS_DATA, excluded=["tls_failure"], side=["server"], lost_s=delay_s)


@register_scenario
def record_resolver_refuses(lab: Lab) -> Case:
    lab.start_network()
    start_dnsmasq(lab, [])
    lab.start_capture("client", "middle")
    lab.client.run_command("curl", "-qsS", "http://shop.example.invalid/", expected_status=(6,))
    what = "The resolver has no upstream server and refuses the query."
    return Case(what, ["slow_dns"], [Check("dns.flags.rcode!=0")], side=["resolver"])


@register_scenario
def record_upload_bufferbloat(lab: Lab) -> Case:
    lab.start_network(uplink=Channel(1e6, 150_000))
    start_nginx(lab)
    path = create_static_file(lab, "backup.tar", 1_100_000)
    lab.start_capture()
    upload = lab.client.start_process(*build_curl_command(lab, ["/api/backup"], f"-H Expect: -T {path}"))
    time.sleep(2)
    for api_path in build_api_paths(lab, 3):
        run_curl(lab, [api_path])
    upload.wait()
    what = "A backup fills the uplink's buffer. Each of 3 small requests, on a new connection, waits in that queue."
    also = ["bottleneck_bandwidth", "ack_path_congested"]
    return Case(what, ["bufferbloat"], HAS_DATA, also=also, excluded=["slow_answer"], side=["path"])


@register_scenario
def record_corrupted_segments(lab: Lab) -> Case:
    def corrupt_frame(frame: bytearray) -> None:
        if b"poison" in frame:
            frame[-1] ^= 1

    lab.tls = False
    lab.start_network(uplink=Channel(rewrite_frame=corrupt_frame))
    start_nginx(lab)
    lab.start_capture("server")
    run_curl(lab, ["/api/a", "/api/poison"], "-m 5", expected_status=(28,))
    what = "A device corrupts one request in every transmission. The server's kernel discards it for its checksum."
    return Case(what, ["ignored_by_host"], [Check("tcp.checksum.status==0", 3)], also=["timeouts"], lost_s=5)


@register_scenario
def record_syn_ack_loss(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.router.add_firewall_rules("forward", "tcp flags & (syn | ack) == syn | ack numgen inc mod 100 < 3 drop")
    lab.start_capture()
    run_curl(lab, build_api_paths(lab, 2))
    what = "The path drops the first 3 SYN-ACKs. The connection then works."
    return Case(what, ["slow_connect"], HAS_DATA, also=["timeouts", "accept_queue"], not_high=["accept_queue"])


@register_scenario
def record_request_blocked_by_filter(lab: Lab) -> Case:
    lab.tls = True
    lab.start_network()
    start_nginx(lab)
    lab.router.add_firewall_rules("forward", "iifname lan0 meta l4proto tcp meta length > 300 drop")
    lab.start_capture("client", "middle")
    run_curl(lab, ["/api/a"], "-m 6", expected_status=(28,))
    what = "A firewall completes the TCP handshake, and then drops the ClientHello each time."
    return Case(what, ["timeouts", "tls_failure"], HAS_DATA, also=["mtu_black_hole"], excluded=["no_answer"], lost_s=6)


@register_scenario
def record_healthy_server_errors(lab: Lab) -> Case:
    lab.start_network()
    paths = build_api_paths(lab, 8)
    start_nginx(lab).routes |= dict.fromkeys(paths[2:5], partial(Handler.send_body, status=500))
    lab.start_capture()
    run_curl(lab, paths)
    return Case("Healthy TCP. The application answers 3 of 8 requests at once with status 500.", [], HAS_DATA)


@register_scenario
def record_healthy_heartbeats(lab: Lab) -> Case:
    lab.start_network()

    def send_heartbeats(connection: socket.socket, interval_s: float) -> None:
        for _ in range(5):
            time.sleep(interval_s)
            connection.sendall(build_payload(120))
        time.sleep(2)

    start_server(lab, 7946, partial(send_heartbeats, interval_s=2.3))
    lab.start_capture()
    connection = connect_socket(lab, 7946)
    send_heartbeats(connection, 2.0)
    return Case("Healthy. Two cluster members each send a heartbeat on their own timer.", [], HAS_DATA)


@register_scenario
def record_healthy_parallel_downloads(lab: Lab) -> Case:
    lab.start_network(Channel(8e6, int(1e6 * lab.rtt_s) + 20_000))
    start_nginx(lab)
    create_static_file(lab, "layer.tar", 1_200_000)
    lab.start_capture()
    run_concurrently((0.0, partial(run_curl, lab, ["/static/layer.tar"])) for _ in range(4))
    what = "Healthy. Four parallel downloads share a full link."
    return Case(what, [], HAS_DATA, also=["bottleneck_bandwidth"])


@register_scenario
def record_healthy_capture_ends_early(lab: Lab) -> Case:
    lab.start_network(Channel(6e6, 60_000))
    start_nginx(lab)
    create_static_file(lab, "image.iso", 9_000_000)
    lab.start_capture()
    threading.Thread(target=run_curl, args=[lab, ["/static/image.iso"]], daemon=True).start()
    time.sleep(2.5)
    what = "Healthy. The capture stops in the middle of a download that fills its link."
    return Case(what, [], HAS_DATA, also=["bottleneck_bandwidth"])
