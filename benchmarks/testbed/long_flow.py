"""Records one real flow at 800 Mbit/s, for timing. Past 4 GiB its sequence numbers wrap."""

import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.testbed.hosts import NamespaceHost, create_namespace, require_root, run_ip_batch
from benchmarks.testbed.record import HIGH_PRIORITY_PREFIX, start_process, start_tcpdump, wait_for_listener

LARGE_BUFFERS: dict[str, object] = {"tcp_rmem": "4096 131072 134217728", "tcp_wmem": "4096 16384 134217728"}
SHAPER = ("tbf", "rate", "800mbit", "burst", "256kb", "limit", "20mb")
CAPTURE_BUFFER_KIB = 524288


def record_long_flow(output_path: Path, size_bytes: int) -> None:
    require_root()
    with ExitStack() as stack:
        router = stack.enter_context(create_namespace("r"))
        sender, receiver = (
            NamespaceHost(stack.enter_context(create_namespace(f"h{n}")), f"10.13.{n}.{n}") for n in (1, 2)
        )
        run_ip_batch(router, "link add br0 up type bridge")
        for n, host in enumerate((sender, receiver), 1):
            run_ip_batch(router, f"link add v{n} master br0 up type veth peer name eth0 netns {host.namespace}")
            run_ip_batch(host.namespace, f"addr add {host.address}/16 dev eth0", "link set eth0 up")
            host.disable_offload()
            host.set_sysctls(LARGE_BUFFERS)
        subprocess.run(["tc", "-n", router, "qdisc", "add", "dev", "v2", "root", *SHAPER], check=True)
        start_tcpdump(stack, sender, output_path, "-B", CAPTURE_BUFFER_KIB)
        server = start_process(stack, receiver.build_argv("iperf3", "-s", "-1"))
        wait_for_listener([server], receiver)
        sender.run(*HIGH_PRIORITY_PREFIX, "iperf3", "-c", receiver.address, "-n", size_bytes, "-C", "cubic")
        time.sleep(2)  # libpcap delivers a partially filled buffer only after its 1 s timeout
