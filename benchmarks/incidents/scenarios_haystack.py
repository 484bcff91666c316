"""One faulty connection among many healthy ones."""

from contextlib import suppress
from functools import partial

from benchmarks.incidents.backend import create_delayed_route
from benchmarks.incidents.case import (
    NETWORK_CAUSES,
    RESET,
    RETRANSMISSION,
    SYN,
    Case,
    Check,
    build_delay_check,
    register_scenario,
)
from benchmarks.incidents.haystack import run_background_traffic, run_visit, start_site
from benchmarks.incidents.lab import Lab
from benchmarks.incidents.services import create_static_file


@register_scenario
def record_haystack_slow_answer(lab: Lab) -> Case:
    backend, address = start_site(lab)
    delay_s = lab.rng.uniform(3, 6)
    backend.routes["/api/search"] = create_delayed_route(delay_s)
    count = run_background_traffic(lab, partial(run_visit, lab, address, ["/api/login", "/api/search", "/api/cart"]))
    return Case(
        f"Among {count} healthy connections, one request from {address} takes the server {delay_s:.1f} s.",
        ["slow_answer"],
        [build_delay_check(lab.port, delay_s), Check(SYN, count)],
        also=["sender_application"],
        excluded=[*NETWORK_CAUSES, "no_connection_reuse"],
        side=["server"],
        lost_s=delay_s,
    )


@register_scenario
def record_haystack_no_answer(lab: Lab) -> Case:
    backend, address = start_site(lab)
    backend.routes["/api/checkout"] = create_delayed_route(60)

    def run_affected_visit() -> None:
        with suppress(TimeoutError):
            run_visit(lab, address, ["/api/cart", "/api/checkout"], timeout_s=8)

    count = run_background_traffic(lab, run_affected_visit)
    return Case(
        f"Among {count} healthy connections, the second request of {address} is never answered; it closes after 8 s.",
        ["no_answer"],
        [Check(f"{lab.family.replace('6', 'v6')}.src=={address} && tcp.time_delta>7")],
        also=["closed_early"],
        excluded=[*NETWORK_CAUSES, "no_connection_reuse"],
        side=["server"],
        lost_s=8,
    )


@register_scenario
def record_haystack_mtu_black_hole(lab: Lab) -> Case:
    backend, address = start_site(lab)
    backend.routes["/api/report"] = create_delayed_route(0, 30_000)
    lab.router.add_firewall_rules("forward", f"{lab.family} daddr {address} meta length > 1400 drop")

    def run_affected_visit() -> None:
        with suppress(TimeoutError):
            run_visit(lab, address, ["/api/report"], timeout_s=8)

    count = run_background_traffic(lab, run_affected_visit, "server")
    return Case(
        f"Among {count} healthy connections, {address} is behind a tunnel that silently drops packets over 1400 bytes.",
        ["mtu_black_hole"],
        [Check(f"{RETRANSMISSION} && tcp.len>1380", 3)],
        also=["timeouts", "closed_early"],
        excluded=["slow_answer", "no_connection_reuse"],
        side=["path"],
        lost_s=8,
    )


@register_scenario
def record_haystack_lossy_client(lab: Lab) -> Case:
    _, address = start_site(lab)
    create_static_file(lab, "app.js", 400_000)
    rule = f"{lab.family} daddr {address} meta length > 1000 numgen random mod 100 < 12 drop"
    lab.router.add_firewall_rules("forward", rule)
    count = run_background_traffic(lab, partial(run_visit, lab, address, ["/static/app.js"]), "server")
    return Case(
        f"Among {count} healthy connections, the path to {address} drops 12% of the packets of a 400 kB download.",
        ["packet_loss", "timeouts"],
        [Check(RETRANSMISSION, 15)],
        excluded=["slow_answer", "no_connection_reuse"],
        side=["path"],
    )


@register_scenario
def record_haystack_middlebox_reset(lab: Lab) -> Case:
    _, address = start_site(lab)
    rule = f"{lab.family} saddr {address} tcp flags & psh == psh numgen inc mod 100 > 2 reject with tcp reset"
    lab.router.add_firewall_rules("forward", rule)

    def run_affected_visit() -> None:
        with suppress(OSError):
            run_visit(lab, address, [f"/api/cart/{index}" for index in range(6)])

    count = run_background_traffic(lab, run_affected_visit, "middle")
    return Case(
        f"Among {count} healthy connections, a firewall at the capture point answers one request of {address} with a"
        " RST. It has TTL 64 and arrives sooner than the server could answer.",
        ["middlebox_reset"],
        [Check(f"tcp.srcport=={lab.port} && {RESET} && (ip.ttl==64 || ipv6.hlim==64)")],
        also=["closed_early"],
        excluded=[*NETWORK_CAUSES, "no_connection_reuse"],
        side=["path"],
    )
