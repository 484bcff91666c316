"""Incidents in which a connection opens late or does not open."""

import socket
import time

from benchmarks.incidents.backend import Backend
from benchmarks.incidents.case import NETWORK_CAUSES, NO_RETRANSMISSION, RESET, SYN, Case, Check, register_scenario
from benchmarks.incidents.clients import build_api_paths, fetch_path, get_url, open_connection, run_curl
from benchmarks.incidents.host import SYN_MATCH
from benchmarks.incidents.lab import CLIENT_SUBNET, Lab
from benchmarks.incidents.services import start_dnsmasq, start_nginx

TCP_REPAIR = 19
SYN_RETRANSMISSION = f"{SYN} && tcp.time_relative>0.9"


@register_scenario
def record_slow_connect_syn_loss(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    drop_count = lab.rng.randint(2, 3)
    lab.client.set_sysctl("ipv4.tcp_syn_linear_timeouts", 0)
    lab.router.add_firewall_rules("forward", f"{SYN_MATCH} numgen inc mod 100 < {drop_count} drop")
    lab.start_capture("client", "middle")
    run_curl(lab, build_api_paths(lab, 3))
    return Case(
        f"A firewall drops the first {drop_count} SYNs. The connection then opens and 3 requests are answered at once.",
        ["slow_connect"],
        [Check(SYN_RETRANSMISSION, drop_count, drop_count)],
        also=["accept_queue", "timeouts"],
        excluded=["slow_answer", "connection_failed"],
        lost_s=2**drop_count - 1,
    )


@register_scenario
def record_slow_connect_ipv6_fallback(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    start_dnsmasq(lab, [lab.get_server_address(True), lab.get_server_address(False)])
    lab.router.add_firewall_rules("forward", "meta nfproto ipv6 drop")
    timeout_s = lab.rng.randint(4, 7)
    lab.start_capture("client", "middle")
    options = f"--no-config --no-hsts -O /dev/null --prefer-family=IPv6 --connect-timeout={timeout_s}".split()
    lab.client.run_command("wget", *options, f"--ca-certificate={lab.asset_directory}/tls.crt", get_url(lab, "/api/a"))
    return Case(
        f"IPv6 is black-holed. wget tries the AAAA address for {timeout_s} s, then succeeds at once over IPv4.",
        ["slow_connect"],
        [Check(f"ipv6 && {SYN}", 3), Check("ip && tcp.len>0", 2)],
        also=["connection_failed"],
        excluded=["slow_answer", "slow_dns"],
        lost_s=timeout_s,
    )


@register_scenario
def record_accept_queue(lab: Lab) -> Case:
    lab.tls = False
    lab.start_network()
    Backend(lab.server, lab.port, backlog=3).accept_interval_s = 0.15
    lab.start_capture("server", "server", "client")
    count = lab.rng.randint(20, 30)
    run_curl(lab, build_api_paths(lab, count), "-Z --parallel-immediate -H Connection:close")
    counters = lab.server.run_command("nstat", "-asz", "TcpExtListenOverflows").split()
    if int(counters[-2]) < 5:
        raise RuntimeError(f"expected at least 5 listen queue overflows: {counters}")
    return Case(
        f"{count} connections arrive together at a server with a listen backlog of 3 that accepts one each 0.15 s."
        f" The kernel counted {counters[-2]} listen queue overflows.",
        ["accept_queue"],
        [Check("tcp.analysis.retransmission", 5)],
        also=["slow_connect", "slow_answer"],
        excluded=["packet_loss", "mtu_black_hole", "policer"],
        side=["server"],
    )


@register_scenario
def record_slow_dns_dead_resolver(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    timeout_s = lab.rng.choice((2, 5))
    start_dnsmasq(lab, [lab.get_server_address()], 1, timeout_s)
    lab.start_capture("client", "middle")
    for path in build_api_paths(lab, 2):
        run_curl(lab, [path])
    return Case(
        f"The first resolver in resolv.conf is silent. Each of 2 curl runs waits {timeout_s} s for it. TCP is fast.",
        ["slow_dns"],
        [Check("dns.flags.response==0", 8), Check("dns.flags.response==1", 2, 4), NO_RETRANSMISSION],
        excluded=[*NETWORK_CAUSES, "slow_answer"],
        side=["resolver"],
        lost_s=2 * timeout_s,
    )


@register_scenario
def record_dns_name_error(lab: Lab) -> Case:
    lab.start_network()
    start_dnsmasq(lab, [])
    lab.start_capture("client", "middle")
    run_curl(lab, ["/api/status"], "--retry 2 --retry-delay 1", expected_status=(6,))
    return Case(
        "The service's DNS record is missing. curl gets NXDOMAIN three times and never connects; there is no TCP.",
        ["slow_dns"],
        [Check("dns.flags.rcode==3", 2), Check("tcp", 0, 0)],
        side=["resolver"],
    )


@register_scenario
def record_tls_untrusted_certificate(lab: Lab) -> Case:
    lab.tls = True
    lab.start_network()
    start_nginx(lab)
    lab.start_capture()
    for _ in range(2):
        lab.client.run_command("curl", "-qs", get_url(lab, "/api/status"), expected_status=(60,))
    return Case(
        "curl does not trust the server's certificate, and aborts the TLS handshake with an alert, twice.",
        ["tls_failure"],
        [Check(f"tcp.dstport=={lab.port} && tcp.payload[0:1]==15", 2)],
        also=["closed_early"],
        excluded=[*NETWORK_CAUSES, "middlebox_reset"],
    )


@register_scenario
def record_rejected_by_icmp(lab: Lab) -> Case:
    lab.start_network()
    lab.router.add_firewall_rules("forward", f"tcp dport {lab.port} reject with icmpx type admin-prohibited")
    lab.start_capture("client", "middle")
    run_curl(lab, ["/api/status"], "--retry 2 --retry-delay 1 --retry-all-errors", expected_status=(7,))
    return Case(
        "A firewall answers each SYN with ICMP 'administratively prohibited'. curl tries 3 times.",
        ["rejected_by_icmp"],
        [Check("icmp.type==3 || icmpv6.type==1", 3)],
        also=["connection_failed"],
        side=["path"],
    )


@register_scenario
def record_connection_refused(lab: Lab) -> Case:
    lab.start_network()
    lab.start_capture()
    run_curl(lab, ["/api/status"], "--retry 3 --retry-delay 1 --retry-all-errors", expected_status=(7,))
    return Case(
        "Nothing listens on the port. The server's kernel refuses each of 4 attempts.",
        ["connection_failed"],
        [Check(RESET, 4, 4)],
        excluded=["middlebox_reset", "closed_early"],
        side=["server"],
    )


@register_scenario
def record_connection_unanswered(lab: Lab) -> Case:
    lab.start_network()
    lab.router.add_firewall_rules("forward", f"tcp dport {lab.port} drop")
    lab.start_capture("client", "middle")
    run_curl(lab, ["/api/status"], "--connect-timeout 8", expected_status=(28,))
    return Case(
        "A firewall silently drops every SYN, and curl times out after 8 s.",
        ["connection_failed"],
        [Check(SYN, 4), Check("tcp.flags.ack==1", 0, 0)],
        excluded=["slow_answer", "no_answer"],
    )


@register_scenario
def record_stale_connection(lab: Lab) -> Case:
    lab.start_network()
    start_nginx(lab)
    port = lab.rng.randrange(40000, 60000)
    connection = open_connection(lab, lab.get_address(CLIENT_SUBNET, 10), port)
    fetch_path(connection, "/api/status")
    time.sleep(0.5)
    connection.sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)  # close() then sends no FIN, as after a reboot
    connection.close()
    lab.router.add_firewall_rules("forward", "tcp flags & rst == rst drop")
    lab.start_capture()
    run_curl(lab, ["/api/status"], f"--local-port {port} --connect-timeout 6", expected_status=(28,))
    return Case(
        "A restarted client reuses the ports of a connection that the server still holds. Each SYN gets a challenge"
        " ACK, and a firewall drops the client's RSTs, so curl times out after 6 s.",
        ["stale_connection"],
        [Check(f"tcp.srcport=={lab.port} && tcp.flags==0x10", 2), Check("tcp.flags==0x12", 0, 0)],
        also=["connection_failed"],
        excluded=["accept_queue", "packet_loss"],
    )
