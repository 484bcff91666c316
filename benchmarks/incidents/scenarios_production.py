"""Faults and healthy patterns of production systems: other protocols, timeouts, retries and partial failures."""

import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from benchmarks.incidents.backend import Backend, Handler, build_payload, create_delayed_route
from benchmarks.incidents.case import NETWORK_CAUSES, RESET, SYN, Case, Check, register_scenario
from benchmarks.incidents.clients import (
    build_api_paths,
    build_ssh_command,
    fetch_path,
    open_connection,
    run_concurrently,
    run_curl,
    run_psql,
)
from benchmarks.incidents.host import SYN_MATCH
from benchmarks.incidents.lab import SERVER_NAME, Lab
from benchmarks.incidents.link import Channel
from benchmarks.incidents.services import (
    BACKEND_PORT,
    create_static_file,
    start_dnsmasq,
    start_nginx,
    start_postgres,
    start_sshd,
)

HAS_DATA = [Check("tcp.len>0", 2)]


def start_server(lab: Lab, port: int, serve_connection: Callable[[socket.socket], None]) -> None:
    """Run `serve_connection` in a thread for each connection to `port`."""
    with lab.server.enter_namespace():
        listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)

    def serve_and_close(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            serve_connection(connection)

    def accept_connections() -> None:
        while True:
            threading.Thread(target=serve_and_close, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept_connections, daemon=True).start()


def connect_socket(lab: Lab, port: int, timeout_s: float = 30) -> socket.socket:
    with lab.client.enter_namespace():
        connection = socket.create_connection((SERVER_NAME, port), timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


@register_scenario
def record_cache_blocked_by_slow_command(lab: Lab) -> Case:
    lab.start_network()
    delay_s, slow_index = lab.rng.uniform(2, 4), lab.rng.randrange(5, 20)

    def serve_connection(connection: socket.socket) -> None:
        while request := connection.recv(1000):
            time.sleep(delay_s if b"user:%d\r" % slow_index in request else 0)
            connection.sendall(b"$5\r\nhello\r\n")

    start_server(lab, 6379, serve_connection)
    lab.start_capture()
    with connect_socket(lab, 6379) as connection:
        for index in range(25):
            connection.sendall(b"*2\r\n$3\r\nGET\r\n$7\r\nuser:%d\r\n" % index)
            connection.recv(1000)
            time.sleep(0.1)
    what = f"A cache answers 24 tiny commands at once, and one only after {delay_s:.1f} s."
    return Case(what, ["slow_answer"], HAS_DATA, excluded=NETWORK_CAUSES, side=["server"], lost_s=delay_s)


@register_scenario
def record_mail_greeting_delay(lab: Lab) -> Case:
    lab.start_network()
    delay_s = lab.rng.choice((3, 5))

    def serve_connection(connection: socket.socket) -> None:
        time.sleep(delay_s)
        connection.sendall(b"220 mail.example.test ESMTP\r\n")
        while connection.recv(4000):
            connection.sendall(b"250 2.0.0 Ok\r\n")

    start_server(lab, 25, serve_connection)
    lab.start_capture()
    with connect_socket(lab, 25) as connection:
        for command in (b"EHLO client\r\n", b"MAIL FROM:<a@example.test>\r\n", b"RCPT TO:<b@example.test>\r\n"):
            connection.recv(1000)
            connection.sendall(command)
        connection.recv(1000)
    what = f"A mail server waits {delay_s} s for a reverse lookup before its greeting."
    return Case(what, ["slow_answer"], HAS_DATA, excluded=NETWORK_CAUSES, side=["server"], lost_s=delay_s)


@register_scenario
def record_response_truncated(lab: Lab) -> Case:
    lab.start_network()

    def send_half_body(handler: Handler) -> None:
        handler.send_headers(200, {"Content-Length": "120000"})
        handler.wfile.write(build_payload(50_000))
        handler.close_connection = True

    lab.tls, lab.snap_length = False, 65535
    Backend(lab.server, lab.port).routes["/report"] = send_half_body
    lab.start_capture()
    run_curl(lab, ["/report"], expected_status=(18,))
    what = "The worker dies after 50 kB of a 120 kB response, and the kernel closes the connection with a FIN."
    return Case(what, ["closed_early"], HAS_DATA, excluded=NETWORK_CAUSES, side=["server"])


@register_scenario
def record_gateway_timeout(lab: Lab) -> Case:
    lab.start_network()
    paths = build_api_paths(lab, 4)
    start_nginx(lab, directives="proxy_read_timeout 3;", on_router=True).routes[paths[2]] = create_delayed_route(20)
    lab.start_capture("router")
    run_curl(lab, paths)
    host = lab.get_server_address()
    return Case(
        "A backend hangs on one request. After 3 s the proxy closes that connection and answers 504.",
        ["no_answer"],
        HAS_DATA,
        excluded=NETWORK_CAUSES,
        side=["server"],
        lost_s=3,
        endpoint=f"[{host}]:{BACKEND_PORT}" if lab.ipv6 else f"{host}:{BACKEND_PORT}",
    )


@register_scenario
def record_backend_unreachable(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab, directives="proxy_connect_timeout 4;", on_router=True)
    lab.server.add_firewall_rules("input", f"tcp dport {BACKEND_PORT} drop")
    lab.start_capture("router")
    run_curl(lab, build_api_paths(lab, 1))
    what = "A firewall drops the proxy's SYNs to its backend. After 4 s the proxy answers 504."
    return Case(what, ["connection_failed"], [Check(SYN, 3)], excluded=["slow_answer"], lost_s=4)


@register_scenario
def record_server_power_loss(lab: Lab) -> Case:
    lab.start_network(Channel(3e6, 60_000))
    start_nginx(lab)
    create_static_file(lab, "image.iso", 5_000_000)
    lab.start_capture("client", "middle")
    threading.Timer(1.5, lab.router.add_firewall_rules, ["forward", "meta l4proto tcp drop"]).start()
    run_curl(lab, ["/static/image.iso"], "-m 7", expected_status=(28,))
    what = (
        "The server vanishes 1.5 s into a download. The client gives up after 7 s, and its FIN is never acknowledged."
    )
    return Case(
        what, ["timeouts"], HAS_DATA, also=["no_answer", "bottleneck_bandwidth"], not_high=["no_answer"], lost_s=5.5
    )


@register_scenario
def record_tls_handshake_rejected(lab: Lab) -> Case:
    lab.tls = True
    lab.start_network()
    start_nginx(lab, directives="ssl_protocols TLSv1.3; ssl_reject_handshake on;")
    lab.start_capture()
    run_curl(lab, ["/api/a"], "--tls-max 1.2", expected_status=(35,))
    what = "The server rejects the ClientHello with an alert."
    return Case(what, ["tls_failure"], HAS_DATA, also=["closed_early"], side=["server"])


@register_scenario
def record_client_certificate_required(lab: Lab) -> Case:
    lab.tls = True
    lab.start_network()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=lab.asset_directory / "tls.crt")
    context.load_cert_chain(lab.asset_directory / "tls.crt", lab.asset_directory / "tls.key")
    context.verify_mode = ssl.CERT_REQUIRED
    start_server(lab, lab.port, lambda connection: context.wrap_socket(connection, server_side=True).close())
    lab.start_capture()
    run_curl(lab, ["/api/a"], expected_status=(35, 55, 56))
    what = "A TLS 1.3 server requires a client certificate, and curl has none. The alert follows the client's Finished."
    return Case(what, ["tls_failure"], HAS_DATA, also=["closed_early"])


@register_scenario
def record_one_dead_replica(lab: Lab) -> Case:
    lab.ipv6 = False
    lab.start_network()
    start_nginx(lab)
    lab.client.set_sysctl("ipv4.tcp_syn_linear_timeouts", 0)
    lab.router.add_firewall_rules("forward", f"{SYN_MATCH} tcp sport {{ 41003, 41008 }} drop")
    lab.start_capture("client", "middle")
    for index in range(12):
        run_curl(lab, [f"/api/{index}"], f"--local-port {41000 + index} --connect-timeout 2", expected_status=(0, 28))
    what = "A load balancer hashes 2 of 12 connections to a dead replica, and each of those connects times out in 2 s."
    return Case(what, ["connection_failed"], [Check(SYN, 13)], excluded=["slow_answer", "accept_queue"])


@register_scenario
def record_aaaa_queries_dropped(lab: Lab) -> Case:
    lab.ipv6 = False
    lab.start_network()
    start_nginx(lab)
    start_dnsmasq(lab, [lab.get_server_address()], timeout_s=2)
    # The question's type follows the 8 bytes of UDP, 12 of DNS and 18 of the name.
    lab.router.add_firewall_rules("forward", "udp dport 53 @th,304,16 28 drop")
    lab.start_capture("client", "middle")
    start = time.monotonic()
    run_curl(lab, ["/api/a"])
    what = "A firewall drops AAAA queries. The A query is answered at once, but the resolver library waits for both."
    lost_s = time.monotonic() - start - 5 * lab.rtt_s
    return Case(what, ["slow_dns"], [Check("dns.qry.type==28", 2)], excluded=NETWORK_CAUSES, lost_s=lost_s)


@register_scenario
def record_connection_pool_exhausted(lab: Lab) -> Case:
    lab.start_network()
    lock, paths = threading.Lock(), build_api_paths(lab, 12)

    def hold_lock(handler: Handler) -> None:
        with lock:
            time.sleep(0.35)
        handler.send_body()

    start_nginx(lab).routes |= dict.fromkeys(paths, hold_lock)
    lab.start_capture()
    run_curl(lab, paths, "-Z --parallel-immediate")
    what = "12 parallel requests queue for one database connection, and each holds it for 0.35 s."
    return Case(
        what, ["slow_answer"], HAS_DATA, excluded=[*NETWORK_CAUSES, "accept_queue"], side=["server"], lost_s=4.2
    )


@register_scenario
def record_upload_to_blocked_reader(lab: Lab) -> Case:
    lab.start_network()
    delay_s = lab.rng.uniform(3, 5)

    def serve_connection(connection: socket.socket) -> None:
        time.sleep(delay_s)
        while connection.recv(1 << 16):
            pass

    start_server(lab, 5044, serve_connection)
    lab.start_capture()
    with connect_socket(lab, 5044) as connection:
        connection.sendall(build_payload(900_000))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    what = f"A log collector reads nothing for {delay_s:.1f} s, so its window closes."
    return Case(
        what, ["receiver_application"], HAS_DATA, excluded=["timeouts", "no_answer"], side=["server"], lost_s=delay_s
    )


@register_scenario
def record_database_restart(lab: Lab) -> Case:
    lab.start_network()
    start_postgres(lab)
    lab.start_capture()
    with suppress(RuntimeError):
        run_psql(lab, ["SELECT 1;", "SELECT 2;", "COPY (SELECT 1) TO PROGRAM 'sleep 1; kill -9 $PPID';"])
    what = "The database's backend process is killed in the middle of a statement, and the connection closes."
    return Case(what, ["closed_early"], HAS_DATA, also=["no_answer"], excluded=NETWORK_CAUSES, side=["server"])


@register_scenario
def record_healthy_message_consumer(lab: Lab) -> Case:
    lab.start_network()

    def serve_connection(connection: socket.socket) -> None:
        connection.recv(1000)
        connection.sendall(b"+OK subscribed\r\n")
        for _ in range(6):
            time.sleep(lab.rng.uniform(0.8, 2.5))
            connection.sendall(build_payload(lab.rng.randint(200, 900)))
            connection.recv(1000)

    start_server(lab, 5672, serve_connection)
    lab.start_capture()
    with connect_socket(lab, 5672) as connection:
        connection.sendall(b"SUBSCRIBE orders.created durable prefetch=1\r\n")
        connection.recv(1000)
        while connection.recv(1000):
            connection.sendall(b"ACK delivery-tag=000001\r\n")
    return Case("Healthy. A broker pushes a message now and then, and the consumer acknowledges each.", [], HAS_DATA)


@register_scenario
def record_healthy_metrics_stream(lab: Lab) -> Case:
    lab.start_network()

    def serve_connection(connection: socket.socket) -> None:
        while connection.recv(4000):
            pass

    start_server(lab, 2003, serve_connection)
    lab.start_capture()
    connection = connect_socket(lab, 2003)
    for _ in range(lab.rng.choice((1, 4))):
        connection.sendall(build_payload(700))
        time.sleep(2)
    time.sleep(3)
    connection.close()
    return Case("Healthy. An agent sends metrics one way, and the collector never replies.", [], [Check("tcp.len>0")])


@register_scenario
def record_healthy_search_domains(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    start_dnsmasq(lab, [lab.get_server_address()])
    configuration = (lab.directory / "resolv.conf").read_text()
    lab.write_system_file("resolv.conf", f"{configuration}search shop.svc.test svc.test\noptions ndots:5\n")
    lab.start_capture("client", "middle")
    for path in build_api_paths(lab, 3):
        run_curl(lab, [path])
    what = "Healthy. With ndots:5, each lookup gets NXDOMAIN for two search domains before it succeeds."
    return Case(what, [], [Check("dns.flags.rcode==3", 4)])


@register_scenario
def record_healthy_cancelled_download(lab: Lab) -> Case:
    lab.start_network(Channel(8e6, 80_000))
    start_nginx(lab)
    create_static_file(lab, "film.mp4", 8_000_000)
    lab.start_capture()
    connection = open_connection(lab)
    connection.request("GET", "/static/film.mp4")
    response = connection.getresponse()
    response.read(600_000)
    response.close()
    connection.close()
    what = "Healthy. A player reads the start of a video and then closes, so its kernel resets the connection."
    return Case(what, [], [Check(RESET)], also=["bottleneck_bandwidth"])


@register_scenario
def record_healthy_remote_command(lab: Lab) -> Case:
    lab.start_network()
    start_sshd(lab)
    lab.start_capture()
    lab.client.run_command(*build_ssh_command(lab, "ssh"), SERVER_NAME, "echo start; sleep 3; echo done")
    what = "Healthy. A command over SSH runs for 3 s."
    return Case(what, [], HAS_DATA, also=["slow_answer"], not_high=["slow_answer"])


@register_scenario
def record_healthy_preconnects(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab, directives="keepalive_timeout 4; client_header_timeout 4;")
    lab.start_capture()

    def visit_site(request_count: int) -> None:
        connection = open_connection(lab)
        time.sleep(1.5)
        for path in build_api_paths(lab, request_count):
            fetch_path(connection, path)
        time.sleep(5)
        connection.close()

    run_concurrently((0.01 * count, partial(visit_site, count)) for count in (0, 0, 1, 3))
    what = "Healthy. A browser opens 4 connections in advance and uses 2. The server closes them when they are idle."
    return Case(what, [], [Check(SYN, 4)])
