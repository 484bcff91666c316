"""Incidents in which the network is sound and an application costs the time."""

import subprocess
import time

from benchmarks.incidents.backend import Backend, Handler, build_payload, create_delayed_route
from benchmarks.incidents.case import (
    NETWORK_CAUSES,
    NO_RETRANSMISSION,
    SYN,
    Case,
    Check,
    build_delay_check,
    register_scenario,
)
from benchmarks.incidents.clients import (
    build_api_paths,
    build_ssh_command,
    get_url,
    open_connection,
    run_curl,
    run_psql,
)
from benchmarks.incidents.lab import SERVER_NAME, Lab
from benchmarks.incidents.services import POSTGRES_PORT, create_static_file, start_nginx, start_postgres, start_sshd


def run_slow_requests(lab: Lab, request_count: int, slow_count: int, delay_s: float, http2: bool = False) -> Case:
    lab.tls |= http2
    lab.start_network()
    backend = start_nginx(lab, "http2" if http2 else "")
    paths = build_api_paths(lab, request_count)
    delays = {path: delay_s * lab.rng.uniform(1, 1.6) for path in lab.rng.sample(paths, slow_count)}
    backend.routes = {path: create_delayed_route(delay) for path, delay in delays.items()}
    lab.start_capture()
    run_curl(lab, paths)
    return Case(
        f"curl sends {request_count} HTTP/{2 if http2 else 1.1} requests in turn on one connection to nginx. The"
        f" backend takes {min(delays.values()):.1f} to {max(delays.values()):.1f} s for {slow_count} of them.",
        ["slow_answer"],
        [build_delay_check(lab.port, delay_s, slow_count), NO_RETRANSMISSION],
        also=["sender_application", "round_trips"],
        excluded=[*NETWORK_CAUSES, "slow_client"],
        side=["server"],
        lost_s=sum(delays.values()),
    )


@register_scenario
def record_slow_answer_all(lab: Lab) -> Case:
    count = lab.rng.randint(5, 8)
    return run_slow_requests(lab, count, count, 0.7)


@register_scenario
def record_slow_answer_some(lab: Lab) -> Case:
    lab.rtt_s /= 2
    return run_slow_requests(lab, lab.rng.randint(40, 70), 2, 2.0)


@register_scenario
def record_slow_answer_http2(lab: Lab) -> Case:
    return run_slow_requests(lab, 1, 1, 3.0, http2=True)


@register_scenario
def record_slow_query(lab: Lab) -> Case:
    lab.start_network()
    start_postgres(lab)
    delay_s = lab.rng.uniform(3, 5)
    statements = [f"select * from pg_type limit {lab.rng.randint(1, 20)};" for _ in range(15)]
    statements.insert(lab.rng.randrange(15), f"select pg_sleep({delay_s:.2f});")
    lab.start_capture()
    run_psql(lab, statements)
    return Case(
        f"psql runs 16 queries. PostgreSQL takes {delay_s:.1f} s for one of them.",
        ["slow_answer"],
        [build_delay_check(POSTGRES_PORT, delay_s), NO_RETRANSMISSION],
        also=["sender_application", "round_trips"],
        excluded=NETWORK_CAUSES,
        side=["server"],
        lost_s=delay_s,
    )


@register_scenario
def record_no_answer(lab: Lab) -> Case:
    lab.start_network()
    paths = build_api_paths(lab, lab.rng.randint(1, 5))
    start_nginx(lab).routes[paths[-1]] = create_delayed_route(60)
    timeout_s = lab.rng.randint(6, 10)
    lab.start_capture()
    run_curl(lab, paths, f"-m {timeout_s}", expected_status=(28,))
    return Case(
        f"The backend hangs on the last of {len(paths)} requests. The request is ACKed; curl closes after"
        f" {timeout_s} s.",
        ["no_answer"],
        [Check(f"tcp.dstport=={lab.port} && tcp.time_delta>{timeout_s - 1}"), NO_RETRANSMISSION],
        also=["closed_early"],
        excluded=[*NETWORK_CAUSES, "slow_client"],
        side=["server"],
        lost_s=timeout_s,
    )


@register_scenario
def record_slow_client(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    delays = [lab.rng.uniform(1.2, 2) for _ in range(4)]
    lab.start_capture()
    connection = open_connection(lab)
    for path, delay_s in zip(build_api_paths(lab, 4), delays, strict=False):
        connection.putrequest("POST", path)
        connection.putheader("Content-Length", "6000")
        connection.endheaders()
        time.sleep(delay_s)
        connection.send(build_payload(6000))
        connection.getresponse().read()
    connection.close()
    return Case(
        "A client sends the headers of each of 4 POST requests, and the body 1.2 to 2 s later. nginx answers at once.",
        ["slow_client"],
        [Check(f"tcp.dstport=={lab.port} && tcp.len>0 && tcp.time_delta>1", 4), NO_RETRANSMISSION],
        also=["sender_application"],
        excluded=[*NETWORK_CAUSES, "slow_answer"],
        side=["client"],
        lost_s=sum(delays),
    )


def build_application_window_case(what: str, side: list[str]) -> Case:
    return Case(
        what,
        ["application_window"],
        [NO_RETRANSMISSION, Check("tcp.analysis.bytes_in_flight>80000", 0, 0), Check("tcp.window_size>120000")],
        also=["round_trips", "sender_application"],
        side=side,
        excluded=[*NETWORK_CAUSES, "bottleneck_bandwidth"],
    )


@register_scenario
def record_application_window_sftp(lab: Lab) -> Case:
    lab.rtt_s += 0.07
    lab.start_network()
    start_sshd(lab)
    path = create_static_file(lab, "backup.tar", lab.rng.randint(1_200_000, 1_500_000))
    request_count = lab.rng.randint(1, 2)
    lab.start_capture()
    options = ("-R", str(request_count), "-B", "32768", f"{SERVER_NAME}:{path}", f"{lab.directory}/copy")
    lab.client.run_command(*build_ssh_command(lab, "sftp", *options))
    return build_application_window_case(
        f"sftp downloads with {request_count} outstanding 32 kB read(s) on an idle 50 Mbit/s path.", []
    )


@register_scenario
def record_application_window_http2(lab: Lab) -> Case:
    lab.tls = True
    lab.rtt_s += 0.09
    lab.start_network()
    start_nginx(lab, "http2", "proxy_request_buffering off;")
    path = create_static_file(lab, "upload.bin", lab.rng.randint(1_400_000, 1_800_000))
    lab.start_capture()
    if float(run_curl(lab, ["/api/upload"], f"--http2 -T {path} -w %{{speed_upload}}")) * lab.rtt_s > 70_000:
        raise RuntimeError("the upload exceeded 70 kB per RTT")
    return build_application_window_case(
        "curl uploads over HTTP/2 on an idle 50 Mbit/s path. nginx streams the body, so its 64 kB window"
        " caps the rate.",
        [],
    )


@register_scenario
def record_no_connection_reuse(lab: Lab) -> Case:
    lab.rtt_s += 0.04
    lab.start_network()
    start_nginx(lab)
    count = lab.rng.randint(25, 40)
    lab.start_capture()
    run_curl(lab, build_api_paths(lab, count), "-H Connection:close")
    return Case(
        f"One client sends {count} small requests in turn, each on a new connection (Connection: close).",
        ["no_connection_reuse"],
        [Check(SYN, count, count), NO_RETRANSMISSION],
        also=["round_trips", "slow_start"],
        excluded=[*NETWORK_CAUSES, "slow_answer"],
    )


@register_scenario
def record_round_trips_queries(lab: Lab) -> Case:
    lab.rtt_s += 0.02
    lab.start_network()
    start_postgres(lab)
    count = lab.rng.randint(120, 180)
    lab.start_capture()
    run_psql(lab, [f"select typname from pg_type where oid = {16 + index};" for index in range(count)])
    return Case(
        f"psql runs {count} single-row queries in turn (N+1 pattern). Each costs one RTT; the database is fast.",
        ["round_trips"],
        [Check(f"tcp.dstport=={POSTGRES_PORT} && tcp.len>0", count), NO_RETRANSMISSION],
        excluded=[*NETWORK_CAUSES, "slow_answer", "nagle_delayed_ack"],
        lost_s=count * lab.rtt_s,
    )


class UnbufferedHandler(Handler):
    """The defaults of http.server: headers and body in separate writes, with Nagle's algorithm enabled."""

    disable_nagle_algorithm = False
    wbufsize = 0


@register_scenario
def record_nagle_http_server(lab: Lab) -> Case:
    lab.tls, lab.rtt_s = False, lab.rtt_s / 8
    lab.start_network()
    Backend(lab.server, lab.port, UnbufferedHandler).max_body_bytes = 900
    count = lab.rng.randint(60, 100)
    lab.start_capture()
    run_curl(lab, build_api_paths(lab, count))
    return Case(
        f"Python's http.server writes headers and body separately. Each of {count} bodies waits for a delayed ACK.",
        ["nagle_delayed_ack"],
        [Check(f"tcp.dstport=={lab.port} && tcp.len==0 && tcp.time_delta>0.035", count // 2)],
        also=["round_trips"],
        excluded=[*NETWORK_CAUSES, "slow_answer"],
        side=["server"],
    )


@register_scenario
def record_slow_reader(lab: Lab) -> Case:
    lab.start_network()
    lab.client.set_sysctl("ipv4.tcp_rmem", "4096 131072 262144")
    start_nginx(lab)
    create_static_file(lab, "dump.sql", lab.rng.randint(1_200_000, 1_500_000))
    lab.start_capture()
    curl = lab.client.start_process("curl", "-qsk", get_url(lab, "/static/dump.sql"), stdout=subprocess.PIPE)
    while curl.stdout and curl.stdout.read(65536):
        time.sleep(lab.rng.uniform(0.15, 0.5))
    return Case(
        "curl is piped into a consumer that reads about 200 kB/s, so the client's receive window closes.",
        ["receiver_application"],
        [Check("tcp.analysis.zero_window", 2)],
        also=["slow_client"],
        excluded=["packet_loss", "slow_answer", "bottleneck_bandwidth"],
        side=["client"],
    )


@register_scenario
def record_slow_export(lab: Lab) -> Case:
    lab.start_network()
    chunks = [(lab.rng.uniform(0.15, 0.4), build_payload(lab.rng.randint(9000, 25000))) for _ in range(25)]
    start_nginx(lab).routes["/api/export"] = lambda handler: handler.stream_chunks("text/csv", chunks)
    lab.start_capture()
    run_curl(lab, ["/api/export"])
    return Case(
        "A CSV export is streamed in 25 batches, and the backend takes 0.15 to 0.4 s to produce each.",
        ["sender_application", "slow_answer"],
        [build_delay_check(lab.port, 0.2, 12), NO_RETRANSMISSION],
        excluded=NETWORK_CAUSES,
        side=["server"],
        lost_s=sum(delay_s for delay_s, _ in chunks),
    )


@register_scenario
def record_slow_start_after_idle(lab: Lab) -> Case:
    lab.rtt_s += 0.2
    lab.start_network()
    start_nginx(lab)
    create_static_file(lab, "tile.bin", lab.rng.randint(280_000, 340_000))
    lab.start_capture()
    durations = run_curl(lab, ["/static/tile.bin"] * 4, "--rate 12/m -w %{time_total}\\n").split()
    if min(map(float, durations)) < 3.5 * lab.rtt_s:
        raise RuntimeError(f"expected at least 3.5 RTTs for each response, got {durations} s")
    return Case(
        "4 responses of 300 kB, 5 s apart on one connection over a long, idle 50 Mbit/s path. With"
        " tcp_slow_start_after_idle=1 each restarts from the initial window and takes 4 or more RTTs in place of one.",
        ["slow_start"],
        [NO_RETRANSMISSION],
        also=["round_trips"],
        excluded=[*NETWORK_CAUSES, "slow_answer", "slow_client"],
    )


@register_scenario
def record_proxy_slow_backend(lab: Lab) -> Case:
    lab.start_network()
    backend = start_nginx(lab, on_router=True)
    paths = build_api_paths(lab, 12)
    delays = {path: lab.rng.uniform(1.2, 2.2) for path in lab.rng.sample(paths, 4)}
    backend.routes = {path: create_delayed_route(delay) for path, delay in delays.items()}
    lab.start_capture("router")
    run_curl(lab, paths)
    address = lab.get_server_address()
    return Case(
        f"Both legs of an nginx reverse proxy are in one file. The backend ({address} port 3000) takes"
        " 1.2 to 2.2 s for 4 of 12 requests. The proxy only relays the wait, which counts once.",
        ["slow_answer"],
        [build_delay_check(3000, 1.2, 4), build_delay_check(lab.port, 1.2, 4), NO_RETRANSMISSION],
        also=["sender_application", "round_trips"],
        excluded=NETWORK_CAUSES,
        side=["server"],
        endpoint=f"[{address}]:3000" if ":" in address else f"{address}:3000",
        lost_s=sum(delays.values()),
    )
