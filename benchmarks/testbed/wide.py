"""Scenario families outside the ordinary ranges: extreme RTTs, slow links, other MTUs, cross traffic, two faults."""

from dataclasses import replace
from functools import partial
from random import Random

from benchmarks.testbed.emulator import PathConfig
from benchmarks.testbed.families import (
    BANDWIDTH_LIMITED,
    ScenarioFactory,
    make_rmem_sysctl,
    register_family,
    sample_path,
    sample_traffic,
)
from benchmarks.testbed.scenario import Scenario

WIDE_FAMILIES: dict[str, ScenarioFactory] = {}
LOSS_BASED = ("reno", "cubic")  # with BBR's pacing, `tcp_info` under-reports rwnd-limited time
HIGH_RTT_MS = (200, 600)
LARGE_RMEM_BYTES = 1 << 22

make_wide_scenario = partial(Scenario, "", wide=True)
register_wide_family = partial(register_family, registry=WIDE_FAMILIES)


def sample_low_rtt_path(
    rng: Random, rate_mbps: tuple[float, float], rtt_ms: tuple[float, float] = (1, 5)
) -> PathConfig:
    # Keep the middle capture point far from both ends, because the emulator adds about 0.1 ms.
    return replace(sample_path(rng, rate_mbps, rtt_ms), to_middle=0.25, from_middle=0.25, jitter=0)


def sample_low_rate_path(rng: Random, queue_seconds: float) -> PathConfig:
    # With a lower RTT, even a SYN's serialization delay would be a significant fraction of it.
    path = sample_path(rng, (0.2, 1.5), (90, 180))
    return replace(path, buffer=max(8000, int(path.rate / 8 * queue_seconds)), burst=min(path.burst, 3200))


def add_random_loss(rng: Random, path: PathConfig, low: float, high: float) -> PathConfig:
    return replace(path, loss=round(rng.uniform(low, high), 4))


@register_wide_family("near_saturated")
def build_low_rtt_saturated(rng: Random) -> Scenario:
    return make_wide_scenario(
        sample_low_rtt_path(rng, (8, 25)), sample_traffic(rng, seconds=5), BANDWIDTH_LIMITED, absent=("bufferbloat",)
    )


@register_wide_family("near_loss")
def build_low_rtt_loss(rng: Random) -> Scenario:
    path = add_random_loss(rng, sample_low_rtt_path(rng, (150, 300), (3, 5)), 0.012, 0.025)
    return make_wide_scenario(path, sample_traffic(rng, *LOSS_BASED, seconds=4), "packet_loss", absent=("bufferbloat",))


@register_wide_family("near_small_window")
def build_low_rtt_small_window(rng: Random) -> Scenario:
    path, sysctl = sample_low_rtt_path(rng, (150, 300), (3, 5)), make_rmem_sysctl(rng.choice([16384, 24576]))
    return make_wide_scenario(
        path, sample_traffic(rng, *LOSS_BASED, seconds=3), "receive_window", receiver_sysctl=sysctl
    )


@register_wide_family("near_slow_reader")
def build_low_rtt_slow_reader(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, seconds=4, read_rate=rng.uniform(3e5, 1e6))
    return make_wide_scenario(
        sample_low_rtt_path(rng, (50, 100)), traffic, "receiver_application", receiver_sysctl=make_rmem_sysctl(262144)
    )


@register_wide_family("near_lock_step")
def build_low_rtt_lock_step(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, seconds=2, message=(rng.randrange(200, 3000),), nodelay=True)
    return make_wide_scenario(sample_low_rtt_path(rng, (200, 900), (2, 5)), traffic, "round_trips")


@register_wide_family("near_outage")
def build_low_rtt_outage(rng: Random) -> Scenario:
    path = replace(sample_low_rtt_path(rng, (8, 16)), outages=((1.0, rng.uniform(3.5, 5)),))
    return make_wide_scenario(path, sample_traffic(rng, seconds=8), "timeouts")


@register_wide_family("far_saturated")
def build_high_rtt_saturated(rng: Random) -> Scenario:
    return make_wide_scenario(
        sample_path(rng, (1.5, 3), HIGH_RTT_MS, rng.uniform(1, 1.5)), sample_traffic(rng, seconds=40), BANDWIDTH_LIMITED
    )


@register_wide_family("far_loss")
def build_high_rtt_loss(rng: Random) -> Scenario:
    path = add_random_loss(rng, sample_path(rng, (20, 50), HIGH_RTT_MS), 0.015, 0.03)
    return make_wide_scenario(
        path, sample_traffic(rng, *LOSS_BASED, seconds=30), "packet_loss", absent=("bufferbloat",)
    )


@register_wide_family("far_small_window")
def build_high_rtt_small_window(rng: Random) -> Scenario:
    path, sysctl = sample_path(rng, (20, 50), HIGH_RTT_MS), make_rmem_sysctl(rng.choice([65536, 131072, 262144]))
    traffic = sample_traffic(rng, *LOSS_BASED, seconds=16)
    return make_wide_scenario(path, traffic, "receive_window", absent=("bufferbloat",), receiver_sysctl=sysctl)


@register_wide_family("far_send_buffer")
def build_high_rtt_send_buffer(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, *LOSS_BASED, seconds=15, write=1448, nodelay=True, sndbuf=rng.choice([24576, 49152]))
    return make_wide_scenario(
        sample_path(rng, (20, 50), HIGH_RTT_MS),
        traffic,
        "send_buffer",
        receiver_sysctl=make_rmem_sysctl(LARGE_RMEM_BYTES),
    )


@register_wide_family("far_short_transfer")
def build_high_rtt_short_transfer(rng: Random) -> Scenario:
    size = rng.randrange(100_000, 900_000)
    traffic = sample_traffic(rng, *LOSS_BASED, total=size, write=size)
    return make_wide_scenario(
        sample_path(rng, (50, 100), HIGH_RTT_MS),
        traffic,
        "slow_start",
        receiver_sysctl=make_rmem_sysctl(LARGE_RMEM_BYTES),
    )


@register_wide_family("far_lock_step")
def build_high_rtt_lock_step(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, seconds=10, message=(rng.randrange(200, 8000),), nodelay=True)
    return make_wide_scenario(sample_path(rng, (20, 50), HIGH_RTT_MS), traffic, "round_trips")


@register_wide_family("far_paced_writer")
def build_high_rtt_paced_writer(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, *LOSS_BASED, seconds=12, write=1000, write_gap=rng.uniform(0.03, 0.1), nodelay=True)
    return make_wide_scenario(sample_path(rng, (20, 50), HIGH_RTT_MS), traffic, "sender_application")


@register_wide_family("thin_saturated")
def build_low_rate_saturated(rng: Random) -> Scenario:
    return make_wide_scenario(
        sample_low_rate_path(rng, 0.18), sample_traffic(rng, seconds=16, write=8192), BANDWIDTH_LIMITED
    )


@register_wide_family("thin_bloated")
def build_low_rate_bufferbloat(rng: Random) -> Scenario:
    path = sample_low_rate_path(rng, rng.uniform(1, 2))
    return make_wide_scenario(
        path, sample_traffic(rng, *LOSS_BASED, seconds=16, write=8192), BANDWIDTH_LIMITED, ("bufferbloat",)
    )


@register_wide_family("thin_policed")
def build_low_rate_policed(rng: Random) -> Scenario:
    rate, burst = round(rng.uniform(0.4, 1.2), 1) * 1e6, rng.randrange(30_000, 80_000)
    path = replace(sample_path(rng, (10, 30), (20, 60)), police_rate=rate, police_burst=burst)
    return make_wide_scenario(path, sample_traffic(rng, seconds=12), "policer", ("policer",))


@register_wide_family("thin_paced_writer")
def build_low_rate_paced_writer(rng: Random) -> Scenario:
    path = sample_low_rate_path(rng, 0.5)
    gap = 600 * 8 / (path.rate * rng.uniform(0.1, 0.25))
    return make_wide_scenario(
        path, sample_traffic(rng, seconds=8, write=600, write_gap=gap, nodelay=True), "sender_application"
    )


def register_mtu_families(mtu: int) -> None:
    """Register three families whose link rates scale with `mtu`, which keeps the window in segments constant."""
    scale = mtu / 1500

    @register_wide_family(f"mtu{mtu}_saturated")
    def build_saturated(rng: Random) -> Scenario:
        path = sample_path(rng, (4 * scale, 10 * scale), (25, 60))
        return make_wide_scenario(
            replace(path, buffer=max(path.buffer, 20 * mtu)),
            sample_traffic(rng, seconds=10),
            BANDWIDTH_LIMITED,
            mtu=mtu,
        )

    @register_wide_family(f"mtu{mtu}_loss")
    def build_loss(rng: Random) -> Scenario:
        path = add_random_loss(rng, sample_path(rng, (50 * scale, 100 * scale), (30, 80)), 0.008, 0.025)
        return make_wide_scenario(
            path, sample_traffic(rng, *LOSS_BASED, seconds=10), "packet_loss", absent=("bufferbloat",), mtu=mtu
        )

    @register_wide_family(f"mtu{mtu}_small_window")
    def build_small_window(rng: Random) -> Scenario:
        path, sysctl = sample_path(rng, (50 * scale, 100 * scale), (50, 120)), make_rmem_sysctl(int(65536 * scale))
        return make_wide_scenario(
            path, sample_traffic(rng, *LOSS_BASED, seconds=5), "receive_window", receiver_sysctl=sysctl, mtu=mtu
        )


for _mtu in (576, 1280, 9000):
    register_mtu_families(_mtu)


@register_wide_family("mtu9000_black_hole")
def build_mtu9000_black_hole(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (50, 100)), black_hole_above=1500)
    return make_wide_scenario(
        path, sample_traffic(rng, seconds=5), "mtu_black_hole", mtu=9000, points=("sender", "middle"), deadline=9
    )


@register_wide_family("cross_saturated")
def build_cross_traffic_saturated(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (6, 14), (20, 60)), cross_load=round(rng.uniform(0.2, 0.6), 2))
    return make_wide_scenario(path, sample_traffic(rng, seconds=12), BANDWIDTH_LIMITED)


@register_wide_family("cross_loss")
def build_cross_traffic_loss(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (25, 40), (40, 90)), cross_load=round(rng.uniform(0.3, 0.6), 2))
    return make_wide_scenario(
        add_random_loss(rng, path, 0.01, 0.025), sample_traffic(rng, *LOSS_BASED, seconds=10), "packet_loss"
    )


@register_wide_family("cross_small_window")
def build_cross_traffic_small_window(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (25, 40), (60, 120)), cross_load=round(rng.uniform(0.3, 0.6), 2))
    return make_wide_scenario(
        path, sample_traffic(rng, *LOSS_BASED, seconds=5), "receive_window", receiver_sysctl=make_rmem_sysctl(49152)
    )


@register_wide_family("competing_flows")
def build_competing_flows(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, *LOSS_BASED, seconds=12) * rng.choice([2, 3])
    return make_wide_scenario(sample_path(rng, (6, 14), (20, 60), 1), traffic, BANDWIDTH_LIMITED)


@register_wide_family("shallow_buffer")
def build_shallow_buffer(rng: Random) -> Scenario:
    path = sample_path(rng, (8, 16), (30, 60))
    path.buffer = int(path.rate * path.rtt / 8 * rng.uniform(0.2, 0.4))
    return make_wide_scenario(path, sample_traffic(rng, seconds=12), BANDWIDTH_LIMITED, absent=("bufferbloat",))


@register_wide_family("small_window_and_loss")
def build_small_window_and_loss(rng: Random) -> Scenario:
    path = add_random_loss(rng, sample_path(rng, (50, 100), (30, 60)), 0.0005, 0.001)
    return make_wide_scenario(
        path, sample_traffic(rng, *LOSS_BASED, seconds=10), "receive_window", receiver_sysctl=make_rmem_sysctl(32768)
    )


@register_wide_family("loss_and_small_window")
def build_loss_and_small_window(rng: Random) -> Scenario:
    path = add_random_loss(rng, sample_path(rng, (50, 100), (30, 80)), 0.015, 0.03)
    return make_wide_scenario(
        path, sample_traffic(rng, *LOSS_BASED, seconds=10), "packet_loss", receiver_sysctl=make_rmem_sysctl(98304)
    )


@register_wide_family("loss_and_reordering")
def build_loss_and_reordering(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (50, 100), (30, 80)), reorder=rng.uniform(0.01, 0.03), reorder_delay=0.006)
    return make_wide_scenario(
        add_random_loss(rng, path, 0.01, 0.025), sample_traffic(rng, *LOSS_BASED, seconds=10), "packet_loss"
    )


@register_wide_family("policer_and_loss")
def build_policer_and_loss(rng: Random) -> Scenario:
    rate, burst = round(rng.uniform(1.5, 4), 1) * 1e6, rng.randrange(60_000, 200_000)
    path = replace(sample_path(rng, (50, 100), (15, 35)), police_rate=rate, police_burst=burst)
    return make_wide_scenario(
        add_random_loss(rng, path, 0.001, 0.004), sample_traffic(rng, seconds=10), "policer", ("policer",)
    )


@register_wide_family("slow_reader_and_loss")
def build_slow_reader_and_loss(rng: Random) -> Scenario:
    path = add_random_loss(rng, sample_path(rng, (30, 80), (5, 20)), 0.002, 0.006)
    traffic = sample_traffic(rng, seconds=6, read_rate=rng.uniform(1e5, 2.5e5))
    return make_wide_scenario(path, traffic, "receiver_application", receiver_sysctl=make_rmem_sysctl(262144))


@register_wide_family("slow_writer_and_loss")
def build_slow_writer_and_loss(rng: Random) -> Scenario:
    traffic = sample_traffic(rng, seconds=8, write=4000, write_gap=4000 / rng.uniform(4e4, 9e4), nodelay=True)
    return make_wide_scenario(
        add_random_loss(rng, sample_path(rng, (30, 80), (10, 30)), 0.005, 0.015), traffic, "sender_application"
    )


@register_wide_family("outage_and_loss")
def build_outage_and_loss(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (20, 40), (20, 50)), outages=((1.5, rng.uniform(4, 6)),))
    return make_wide_scenario(
        add_random_loss(rng, path, 0.005, 0.015), sample_traffic(rng, *LOSS_BASED, seconds=9), "timeouts"
    )


@register_wide_family("saturated_and_outage")
def build_saturated_and_outage(rng: Random) -> Scenario:
    path = replace(sample_path(rng, (4, 10), (15, 50)), outages=((rng.uniform(4, 8), 0.4),))
    return make_wide_scenario(path, sample_traffic(rng, seconds=14), BANDWIDTH_LIMITED)
