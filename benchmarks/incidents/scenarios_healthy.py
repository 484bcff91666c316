"""Healthy traffic that resembles a fault. Nothing here deserves a warning."""

import socket
import subprocess
import time
from functools import partial

from benchmarks.incidents.backend import Handler, create_delayed_route
from benchmarks.incidents.case import (
    NETWORK_CAUSES,
    NO_RETRANSMISSION,
    RESET,
    SYN,
    Case,
    Check,
    build_delay_check,
    register_scenario,
)
from benchmarks.incidents.clients import (
    build_api_paths,
    build_ssh_command,
    fetch_path,
    open_connection,
    run_concurrently,
    run_curl,
)
from benchmarks.incidents.haystack import run_background_traffic, start_site
from benchmarks.incidents.lab import SERVER_NAME, Lab
from benchmarks.incidents.link import Channel
from benchmarks.incidents.services import create_static_file, start_dnsmasq, start_nginx, start_sshd


def build_healthy_case(what: str, *checks: Check, also: tuple[str, ...] = (), not_high: tuple[str, ...] = ()) -> Case:
    excluded = [cause for cause in (*NETWORK_CAUSES, "slow_answer", "slow_client") if cause not in also]
    return Case(f"Healthy. {what}", [], list(checks), also=list(also), excluded=excluded, not_high=list(not_high))


def build_prompt_response_check(lab: Lab) -> Check:
    """No response follows a gap that scheduling noise has made long enough to be a true slow answer."""
    return Check(f"tcp.srcport=={lab.port} && tcp.len>30 && tcp.time_delta>{lab.rtt_s + 0.15:.3f}", 0, 0)


@register_scenario
def record_healthy_idle_pool(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.start_capture()

    def use_pooled_connection(pauses: list[float]) -> None:
        connection = open_connection(lab)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 3)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3)
        for path, pause_s in zip(build_api_paths(lab, 3), pauses, strict=False):
            fetch_path(connection, path)
            time.sleep(pause_s)
        connection.close()

    pauses = [[lab.rng.uniform(1, 8) for _ in range(3)] for _ in range(5)]
    run_concurrently((index * 0.1, partial(use_pooled_connection, pauses[index])) for index in range(5))
    return build_healthy_case(
        "A pool of 5 connections is idle for seconds between fast requests, with TCP keep-alives.",
        Check("tcp.analysis.keep_alive", 3),
        build_prompt_response_check(lab),
    )


@register_scenario
def record_healthy_long_polling(lab: Lab) -> Case:
    lab.start_network()

    def send_empty_poll_result(handler: Handler) -> None:
        time.sleep(10)
        handler.send_headers(204, {})

    start_nginx(lab).routes["/events/poll?wait=10"] = send_empty_poll_result
    lab.start_capture()
    run_curl(lab, ["/events/poll?wait=10"] * 4)
    return build_healthy_case(
        "Long polling: the server holds each of 4 equal requests for exactly 10 s and answers 204, and the client asks"
        " again at once. Headers alone cannot rule out a slow server, but do not support high confidence in one.",
        build_delay_check(lab.port, 10, 4),
        NO_RETRANSMISSION,
        also=("slow_answer",),
        not_high=("slow_answer",),
    )


@register_scenario
def record_healthy_server_sent_events(lab: Lab) -> Case:
    lab.start_network()
    events = [(lab.rng.uniform(0.3, 2.5), b'data: {"price": %d}\n\n' % lab.rng.randrange(10**5)) for _ in range(12)]
    start_nginx(lab).routes["/events"] = lambda handler: handler.stream_chunks("text/event-stream", events)
    lab.start_capture()
    run_curl(lab, ["/events"], "-N")
    return build_healthy_case(
        "Server-sent events: the headers come at once, then 12 small events as they occur.",
        build_delay_check(lab.port, 0.5, 6),
        NO_RETRANSMISSION,
    )


@register_scenario
def record_healthy_video_segments(lab: Lab) -> Case:
    lab.start_network(Channel(12e6, 400_000))
    start_nginx(lab)
    for index in range(7):
        create_static_file(lab, f"segment{index}.m4s", lab.rng.randint(120_000, 200_000))
    lab.start_capture()
    run_curl(lab, [f"/static/segment{index}.m4s" for index in range(7)], "--rate 30/m")
    return build_healthy_case(
        "A player fetches one video segment each 2 s, and each arrives in a fraction of that time.",
        Check(f"tcp.dstport=={lab.port} && tcp.len>0 && tcp.time_delta>1", 6),
        NO_RETRANSMISSION,
    )


@register_scenario
def record_healthy_interactive_ssh(lab: Lab) -> Case:
    lab.start_network()
    start_sshd(lab)
    lab.start_capture()
    ssh = lab.client.start_process(*build_ssh_command(lab, "ssh", "-tt", SERVER_NAME), stdin=subprocess.PIPE, bufsize=0)
    assert ssh.stdin
    for line in ("date", "seq 1 300", "echo restarted", "exit"):
        time.sleep(lab.rng.uniform(1.5, 3))
        for character in f"{line}\n":
            ssh.stdin.write(character.encode())
            time.sleep(lab.rng.uniform(0.08, 0.3))
    ssh.wait(10)
    return build_healthy_case(
        "A person types 4 commands into an SSH shell. Each keystroke is echoed in one RTT.",
        Check("tcp.dstport==22 && tcp.len==36", 25),
        NO_RETRANSMISSION,
    )


@register_scenario
def record_healthy_rate_limited_upload(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    path = create_static_file(lab, "backup.tar", 900_000)
    lab.start_capture()
    run_curl(lab, ["/api/upload"], f"--limit-rate {lab.rng.randint(100, 160)}k -T {path}")
    return build_healthy_case(
        "curl --limit-rate paces an upload on purpose. The sender is the limit, and packets cannot show the intent.",
        Check("tcp.time_delta>0.15", 5),
        NO_RETRANSMISSION,
        also=("sender_application",),
    )


@register_scenario
def record_healthy_rate_limited_download(lab: Lab) -> Case:
    lab.start_network()
    lab.client.set_sysctl("ipv4.tcp_rmem", "4096 131072 262144")
    start_nginx(lab)
    create_static_file(lab, "backup.tar", 1_300_000)
    lab.start_capture()
    run_curl(lab, ["/static/backup.tar"], f"--limit-rate {lab.rng.randint(100, 160)}k")
    return build_healthy_case(
        "curl --limit-rate paces a download on purpose. The packets are those of a slow reader, and cannot"
        " show the intent.",
        Check("tcp.analysis.zero_window"),
        NO_RETRANSMISSION,
        also=("receiver_application",),
    )


@register_scenario
def record_healthy_short_download(lab: Lab) -> Case:
    lab.rtt_s += 0.25
    lab.start_network()
    start_nginx(lab)
    create_static_file(lab, "bundle.js", lab.rng.randint(600_000, 900_000))
    lab.start_capture()
    run_curl(lab, ["/static/bundle.js"])
    return build_healthy_case(
        "One file of under 1 MB crosses a long, idle 50 Mbit/s path, and ends in slow start.",
        NO_RETRANSMISSION,
        also=("slow_start", "round_trips"),
    )


@register_scenario
def record_healthy_reset_after_response(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    lab.start_capture()
    for _ in range(4):
        connection = open_connection(lab)
        for path in build_api_paths(lab, 4):
            fetch_path(connection, path)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
        connection.close()
        time.sleep(lab.rng.uniform(0.5, 2))
    return build_healthy_case(
        "A client closes each of 4 connections with a RST (SO_LINGER 0) after it has read every response.",
        Check(RESET, 4),
        build_prompt_response_check(lab),
    )


@register_scenario
def record_healthy_happy_eyeballs(lab: Lab) -> Case:
    lab.rtt_s += 0.04
    lab.start_network()
    start_nginx(lab)
    start_dnsmasq(lab, [lab.get_server_address(True), lab.get_server_address(False)])
    lab.start_capture("client", "middle")
    run_curl(lab, build_api_paths(lab, 3), "--happy-eyeballs-timeout-ms 15")
    return build_healthy_case(
        "curl races IPv6 and IPv4. Both answer; it uses the first and resets the second.",
        Check(SYN, 2, 2),
        Check(RESET),
        build_prompt_response_check(lab),
    )


@register_scenario
def record_healthy_health_checks(lab: Lab) -> Case:
    lab.tls, lab.rtt_s = False, lab.rtt_s / 10
    lab.start_network()
    start_nginx(lab).routes["/healthz"] = create_delayed_route(0, 2)
    lab.start_capture()
    for _ in range(14):
        connection = open_connection(lab)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
        connection.close()
        connection = open_connection(lab)
        fetch_path(connection, "/healthz")
        connection.close()
        time.sleep(1)
    return build_healthy_case(
        "Each second a load balancer makes a TCP check (connect, RST) and an HTTP check on a new connection.",
        Check(SYN, 28, 28),
        Check(RESET, 14),
        build_prompt_response_check(lab),
    )


@register_scenario
def record_healthy_full_link(lab: Lab) -> Case:
    rate_bps = lab.rng.uniform(1.5e6, 2.2e6)
    lab.start_network(Channel(rate_bps, int(rate_bps / 8 * 0.09)))
    start_nginx(lab)
    create_static_file(lab, "release.tar", 1_400_000)
    lab.start_capture()
    if (goodput_bps := 8 * float(run_curl(lab, ["/static/release.tar"], "-w %{speed_download}"))) < 0.82 * rate_bps:
        raise RuntimeError(f"goodput {goodput_bps:.0f} bit/s is under 82% of the link rate {rate_bps:.0f}")
    return build_healthy_case(
        f"A download fills its {rate_bps / 1e6:.1f} Mbit/s link. The few drops come from probing a 90 ms buffer.",
        Check("tcp.analysis.duplicate_ack"),
        also=("bottleneck_bandwidth",),
    )


@register_scenario
def record_healthy_http2_page_load(lab: Lab) -> Case:
    lab.tls = True
    lab.start_network(Channel(20e6))
    start_nginx(lab, "http2")
    for index in range(20):
        create_static_file(lab, f"asset{index}.js", lab.rng.randint(1000, 30_000))
    lab.start_capture()
    run_curl(lab, [f"/static/asset{index}.js" for index in range(20)], "--http2 -Z")
    return build_healthy_case(
        "20 assets are multiplexed on one HTTP/2 connection and load in a few RTTs.",
        Check(SYN, 1, 1),
        NO_RETRANSMISSION,
        build_prompt_response_check(lab),
    )


@register_scenario
def record_healthy_path_mtu_discovery(lab: Lab) -> Case:
    lab.start_network(Channel(20e6))
    start_nginx(lab)
    create_static_file(lab, "report.pdf", lab.rng.randint(150_000, 300_000))
    lab.router.configure_ip("link set lan0 mtu 1400")
    lab.start_capture("server")
    run_curl(lab, ["/static/report.pdf"])
    return build_healthy_case(
        "Path MTU discovery works: ICMP reports MTU 1400, and the server resends smaller segments within one RTT.",
        Check("icmp.code==4 || icmpv6.type==2"),
        Check("tcp.time_delta>0.2", 0, 0),
    )


@register_scenario
def record_healthy_busy_server(lab: Lab) -> Case:
    start_site(lab)
    count = run_background_traffic(lab, None)
    return build_healthy_case(f"{count} different clients each make 1 to 3 fast requests.", Check(SYN, count, count))


@register_scenario
def record_healthy_reverse_proxy(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab, on_router=True)
    lab.start_capture("router")
    run_curl(lab, build_api_paths(lab, 12), "--rate 2/s")
    return build_healthy_case(
        "Both legs of a reverse proxy are in one file. A client sends 2 requests a second and the backend is fast.",
        Check(SYN, 2, 2),
        build_prompt_response_check(lab),
    )
