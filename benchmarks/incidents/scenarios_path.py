"""Incidents in which the path or a TCP setting slows real application traffic."""

import time
from functools import partial

from benchmarks.incidents.backend import create_delayed_route
from benchmarks.incidents.case import NO_RETRANSMISSION, RETRANSMISSION, Case, Check, register_scenario
from benchmarks.incidents.clients import build_api_paths, build_ssh_command, run_concurrently, run_curl, run_psql
from benchmarks.incidents.frame import TCP_ACKNOWLEDGMENT, TCP_SEQUENCE, shift_tcp_field
from benchmarks.incidents.lab import SERVER_NAME, Lab
from benchmarks.incidents.link import Channel
from benchmarks.incidents.services import create_static_file, start_nginx, start_postgres, start_sshd

LOSS_EVIDENCE = "tcp.analysis.retransmission || tcp.analysis.out_of_order || tcp.analysis.lost_segment"
SERVER_CAUSES = ["slow_answer", "no_answer", "sender_application"]


def run_download(lab: Lab, *capture_points: str, size: int = 1_200_000, listen_options: str = "") -> float:
    """Download a static file of about `size` bytes, and return the rate in bit/s."""
    start_nginx(lab, listen_options)
    create_static_file(lab, "release.tar", int(size * lab.rng.uniform(0.85, 1.15)))
    lab.start_capture(*capture_points)
    return 8 * float(run_curl(lab, ["/static/release.tar"], "-w %{speed_download}"))


def require_rate_below(rate_bps: float, maximum_bps: float) -> None:
    if rate_bps > maximum_bps:
        raise RuntimeError(f"the fault had too little effect: rate {rate_bps:.0f} > {maximum_bps:.0f} bit/s")


@register_scenario
def record_loss_download(lab: Lab) -> Case:
    lab.rtt_s += 0.02
    loss_rate = lab.rng.uniform(0.025, 0.04)
    lab.start_network(Channel(loss_rate=loss_rate))
    require_rate_below(run_download(lab), 5e6)
    return Case(
        f"curl downloads from nginx over a 50 Mbit/s link that drops {loss_rate:.1%} of data packets at random.",
        ["packet_loss"],
        [Check(LOSS_EVIDENCE, 10)],
        also=["timeouts"],
        excluded=[*SERVER_CAUSES, "bottleneck_bandwidth"],
        side=["path"],
    )


@register_scenario
def record_loss_small_requests(lab: Lab) -> Case:
    lab.rtt_s = lab.rtt_s / 5
    lab.start_network(Channel(loss_rate=0.12))
    start_nginx(lab).max_body_bytes = 700
    lab.start_capture()
    run_curl(lab, build_api_paths(lab, 120))
    return Case(
        "120 small requests in turn; the path drops 12% of the one-segment responses, and each drop costs a timer."
        " Downstream of the drop, the evidence is retransmitted requests, missing delayed ACKs and gaps in"
        " the IPv4 ID.",
        ["packet_loss", "timeouts"],
        [Check("tcp.time_delta>0.15", 6)],
        also=["round_trips"],
        excluded=SERVER_CAUSES,
        side=["path"],
    )


@register_scenario
def record_outage_during_scp(lab: Lab) -> Case:
    lab.start_network(uplink=Channel(4e6, 60_000))
    start_sshd(lab)
    path = create_static_file(lab, "backup.tar", 1_200_000)
    outage_s = lab.rng.uniform(4, 6)

    def interrupt_forwarding() -> None:
        rule = "meta l4proto tcp quota over 500 kbytes counter drop"
        lab.router.add_firewall_rules("forward", rule)
        for _ in range(100):
            if "packets 0 " not in lab.router.run_command("nft", "list ruleset"):
                break
            time.sleep(0.25)
        time.sleep(outage_s)
        lab.router.flush_firewall()

    lab.start_capture()
    command = build_ssh_command(lab, "scp", "-O", str(path), f"{SERVER_NAME}:/dev/null")
    run_concurrently([(0, interrupt_forwarding), (0.3, partial(lab.client.run_command, *command))])
    return Case(
        f"The path drops everything for about {outage_s:.0f} s in the middle of an scp upload; the RTO backs off.",
        ["timeouts"],
        [Check("tcp.time_delta>1.5"), Check(LOSS_EVIDENCE)],
        also=["packet_loss", "bottleneck_bandwidth"],
        excluded=[*SERVER_CAUSES, "slow_client", "idle_connection_dropped"],
        side=["path"],
    )


@register_scenario
def record_policer(lab: Lab) -> Case:
    lab.start_network()
    rate = lab.rng.randint(120, 220)
    lab.router.add_firewall_rules("forward", f"iifname wan0 limit rate over {rate} kbytes/second drop")
    run_download(lab, size=1_300_000)
    return Case(
        f"An nftables token bucket drops whatever exceeds {rate} kB/s of a download.",
        ["policer"],
        [Check(LOSS_EVIDENCE, 15)],
        also=["packet_loss", "timeouts"],
        excluded=SERVER_CAUSES,
        side=["path"],
    )


@register_scenario
def record_receive_window_database_dump(lab: Lab) -> Case:
    lab.rtt_s += 0.05
    lab.start_network()
    lab.client.set_sysctl("ipv4.tcp_rmem", "4096 32768 32768")
    start_postgres(lab)
    lab.start_capture()
    run_psql(lab, [f"copy (select repeat('x', 200) from generate_series(1, {lab.rng.randint(4500, 6000)})) to stdout;"])
    return Case(
        "psql runs COPY TO STDOUT on a host whose tcp_rmem is capped at 32 kB. The path is idle.",
        ["receive_window"],
        [Check("tcp.dstport==5432 && tcp.window_size>33000", 0, 0), NO_RETRANSMISSION],
        excluded=[*SERVER_CAUSES, "packet_loss", "receiver_application"],
        side=["client"],
    )


@register_scenario
def record_send_buffer_nginx(lab: Lab) -> Case:
    lab.rtt_s += 0.06
    lab.start_network()
    lab.server.configure_ip("link set eth0 gso_max_size 4000")  # a socket may exceed sndbuf by one GSO packet
    require_rate_below(run_download(lab, listen_options="sndbuf=24k"), 8 * 50_000 / lab.rtt_s)
    return Case(
        "nginx listens with sndbuf=24k, which caps the bytes in flight of a download on an idle path.",
        ["send_buffer"],
        [Check("tcp.analysis.bytes_in_flight>90000", 0, 0), NO_RETRANSMISSION],
        excluded=["packet_loss", "receive_window", "slow_answer", "application_window"],
        side=["server"],
    )


@register_scenario
def record_mtu_black_hole(lab: Lab) -> Case:
    lab.start_network()
    backend = start_nginx(lab)
    backend.max_body_bytes = 500
    backend.routes["/api/report"] = create_delayed_route(0, 40_000)
    lab.router.configure_ip("link set lan0 mtu 1400")
    lab.router.add_firewall_rules("output", "meta l4proto { icmp, ipv6-icmp } drop")
    lab.start_capture()
    run_curl(lab, [*build_api_paths(lab, 3), "/api/report"], "-m 8", expected_status=(28,))
    return Case(
        "A link with MTU 1400 drops full-sized segments and its ICMP errors are filtered. Small responses arrive; a"
        " 40 kB response never does, and curl times out after 8 s.",
        ["mtu_black_hole"],
        [Check(LOSS_EVIDENCE), Check("icmp || icmpv6", 0, 0)],
        also=["timeouts", "closed_early"],
        excluded=["slow_answer"],
        side=["path"],
        lost_s=8,
    )


@register_scenario
def record_middlebox_strips_window_scale(lab: Lab) -> Case:
    lab.start_network()
    lab.server.set_sysctl("ipv4.tcp_rmem", "4096 131072 6291456")
    start_nginx(lab)
    lab.router.add_firewall_rules("forward", "tcp flags & (syn | ack) == syn | ack reset tcp option window")
    path = create_static_file(lab, "upload.bin", lab.rng.randint(26_000, 32_000))
    lab.start_capture("server")
    run_curl(lab, ["/api/upload"], f"-H Expect: -T {path}")
    return Case(
        "A firewall strips the window scale option from the SYN-ACK only. The client takes the server's scaled window"
        " as unscaled, and uploads about 500 bytes at a time.",
        ["broken_middlebox"],
        [Check(f"tcp.dstport=={lab.port} && tcp.len>0 && tcp.len<600", 15)],
        also=["receive_window"],
        excluded=["packet_loss", "slow_answer"],
        side=["path"],
    )


@register_scenario
def record_middlebox_breaks_sack(lab: Lab) -> Case:
    delta = lab.rng.randrange(10**8, 10**9)
    lab.start_network(
        Channel(loss_rate=0.02, rewrite_frame=partial(shift_tcp_field, field_offset=TCP_SEQUENCE, delta=delta)),
        Channel(rewrite_frame=partial(shift_tcp_field, field_offset=TCP_ACKNOWLEDGMENT, delta=-delta)),
    )
    run_download(lab, "server", "middle", size=900_000)
    return Case(
        "A firewall randomises sequence numbers but leaves SACK blocks unchanged. The server discards them, so each"
        " drop of a 2% loss rate costs a timeout.",
        ["broken_middlebox"],
        [Check("tcp.options.sack_le>50000000", 20), Check(RETRANSMISSION, 5)],
        also=["timeouts", "packet_loss"],
        excluded=SERVER_CAUSES,
        side=["path"],
    )


@register_scenario
def record_ack_path_congested(lab: Lab) -> Case:
    lab.start_network(Channel(20e6), Channel(400e3, 60_000))
    lab.client.set_sysctl("ipv4.tcp_rmem", "4096 131072 262144")
    start_nginx(lab)
    upload_path = create_static_file(lab, "photos.zip", 650_000)
    create_static_file(lab, "release.tar", 1_000_000)
    lab.start_capture("client", "server")
    run_concurrently(
        [
            (0, partial(run_curl, lab, ["/api/upload"], f"-H Expect: -T {upload_path}")),
            (3, partial(run_curl, lab, ["/static/release.tar"])),
        ]
    )
    return Case(
        "An upload fills a 400 kbit/s uplink. The ACKs of a concurrent download wait in its queue, so the download uses"
        " a fraction of its idle 20 Mbit/s downlink.",
        ["ack_path_congested"],
        [Check("tcp.analysis.ack_rtt>0.4", 20)],
        also=["bufferbloat", "bottleneck_bandwidth", "receive_window", "slow_start", "slow_connect"],
        excluded=SERVER_CAUSES,
        side=["path"],
    )


@register_scenario
def record_bufferbloat(lab: Lab) -> Case:
    lab.start_network(Channel(1e6, 200_000))
    lab.server.configure_ip(
        *(f"route change default via {lab.get_address(2, 1, ipv6)} congctl reno" for ipv6 in (False, True))
    )
    start_nginx(lab).max_body_bytes = 600
    create_static_file(lab, "update.bin", 1_400_000)
    lab.start_capture("client", "server")
    run_concurrently(
        [
            (0, partial(run_curl, lab, build_api_paths(lab, 14), "--rate 2/s")),
            (1.5, partial(run_curl, lab, ["/static/update.bin"])),
        ]
    )
    return Case(
        "A download fills the 1.6 s buffer of a 1 Mbit/s link. API requests on another connection, which took one base"
        " RTT before, now wait in that queue. The server answers at once.",
        ["bufferbloat"],
        [Check("tcp.time_delta>0.7", 3)],
        also=["bottleneck_bandwidth"],
        excluded=SERVER_CAUSES,
        side=["path"],
    )


@register_scenario
def record_ecn_marks(lab: Lab) -> Case:
    lab.rtt_s += 0.02
    lab.start_network(Channel(mark_rate=0.04))
    lab.client.set_sysctl("ipv4.tcp_ecn", 1)
    require_rate_below(run_download(lab), 5e6)
    return Case(
        "A router marks 4% of packets CE on an idle 50 Mbit/s link. Nothing is lost; the marks keep cwnd small.",
        ["ecn_marks"],
        [Check("tcp.flags.cwr==1 && tcp.len>0", 10), NO_RETRANSMISSION],
        excluded=[*SERVER_CAUSES, "packet_loss", "bottleneck_bandwidth"],
        side=["path"],
    )


@register_scenario
def record_reordering(lab: Lab) -> Case:
    lab.rtt_s += 0.03
    lab.start_network(Channel(reorder_rate=0.05, reorder_delay_s=lab.rtt_s * 0.6))
    lab.client.set_sysctl("ipv4.tcp_timestamps", 0)
    lab.client.set_sysctl("ipv4.tcp_dsack", 0)
    require_rate_below(run_download(lab, "client"), 4e6)
    return Case(
        "5% of packets arrive 0.6 RTT late and none is lost. The client sends no timestamps or DSACK, so the server"
        " cannot undo its needless retransmissions.",
        ["reordering"],
        [Check(RETRANSMISSION, 10)],
        excluded=[*SERVER_CAUSES, "packet_loss"],
        side=["path"],
    )


@register_scenario
def record_nat_gateway_loss(lab: Lab) -> Case:
    lab.rtt_s += 0.02
    lab.start_network(Channel(loss_rate=0.04))
    lab.router.add_firewall_rules("postrouting", "oifname wan0 masquerade random", chain_type="nat")
    lab.server.configure_ip(f"route add {lab.get_address(2, 1)} dev eth0 congctl cubic")
    require_rate_below(run_download(lab, "router", size=600_000), 4e6)
    return Case(
        "A capture on all interfaces of a NAT gateway holds one download twice. The client's link drops 4% of packets.",
        ["packet_loss"],
        [Check(RETRANSMISSION, 10), Check("tcp.stream==1")],
        also=["timeouts"],
        excluded=SERVER_CAUSES,
        side=["path"],
        findings=["translated_copy"],
    )
