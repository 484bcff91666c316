"""The topology `client - access link - router - core link - server`, and the parameters that the seed selects."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

from benchmarks.incidents.host import Host
from benchmarks.incidents.link import Channel, forward_frames

SERVER_NAME = "api.example.test"
CAPTURE_POINTS = ("client", "middle", "server")
CAPTURE_FILTER = "tcp or udp or icmp or (icmp6 and ip6[40] < 128)"
CLIENT_SUBNET, SERVER_SUBNET, POOL_SUBNET = 1, 2, 16


class Lab:
    def __init__(self, seed_text: str, directory: Path, asset_directory: Path) -> None:
        self.rng = rng = random.Random(seed_text)
        self.directory, self.asset_directory = directory, asset_directory
        self.ipv6 = rng.random() < 0.35
        self.tls = rng.random() < 0.6
        self.rtt_s = rng.uniform(0.015, 0.07)
        self.snap_length = rng.choice((128, 256, 65535))
        self.site_index = rng.randrange(20, 99)
        self.is_default_port = rng.random() < 0.5
        self.custom_port = rng.randrange(8100, 9900)
        self.capture_point = ""
        self.client, self.router, self.server = Host(), Host(), Host()

    @property
    def port(self) -> int:
        return (443 if self.tls else 80) if self.is_default_port else self.custom_port

    @property
    def family(self) -> str:
        """The nftables keyword of the address family."""
        return "ip6" if self.ipv6 else "ip"

    def get_address(self, subnet: int, index: int, ipv6: bool | None = None) -> str:
        if self.ipv6 if ipv6 is None else ipv6:
            return f"fd00:{self.site_index}:{subnet}::{index}"
        return f"10.{self.site_index}.{subnet + index // 250}.{index % 250}"

    def get_server_address(self, ipv6: bool | None = None) -> str:
        return self.get_address(SERVER_SUBNET, 20, ipv6)

    def get_pool_address(self, index: int) -> str:
        """One of the client host's additional source addresses."""
        return self.get_address(POOL_SUBNET, index + 1 + index // 249)

    def write_system_file(self, name: str, text: str) -> None:
        """Replace /etc/`name` in the scenario's private mount namespace."""
        path = self.directory / name
        is_mounted = path.exists()
        path.write_text(text)
        if not is_mounted:
            subprocess.run(["mount", "--bind", path, f"/etc/{name}"], check=True)

    def start_network(
        self, downlink: Channel | None = None, uplink: Channel | None = None, congestion_control: str = "cubic"
    ) -> None:
        """`downlink` and `uplink` are the two directions of the client's access link."""
        access = (uplink or Channel(), downlink or Channel())
        core = (Channel(rate_bps=1e9), Channel(rate_bps=1e9))
        access_share = self.rng.uniform(0.3, 0.7)
        routes: dict[int, tuple[Channel, int]] = {}
        for host, interface, subnet, index, channels, share in (
            (self.client, "lan0", CLIENT_SUBNET, 10, access, access_share),
            (self.server, "wan0", SERVER_SUBNET, 20, core, 1 - access_share),
        ):
            hop_count = self.rng.randint(1, 6)
            for channel in channels:
                channel.delay_s, channel.hop_count = self.rtt_s * share / 2, hop_count
            host_tap, router_tap = host.open_tap("eth0"), self.router.open_tap(interface)
            routes |= {host_tap: (channels[0], router_tap), router_tap: (channels[1], host_tap)}
            self.configure_interface(host, "eth0", subnet, index, 1, f"congctl {congestion_control}")
            self.configure_interface(self.router, interface, subnet, 1, index, None)
        self.router.set_sysctl("ipv4.ip_forward", 1)
        self.router.set_sysctl("ipv6.conf.all.forwarding", 1)
        self.write_system_file("hosts", f"127.0.0.1 localhost\n{self.get_server_address()} {SERVER_NAME}\n")
        self.write_system_file("resolv.conf", "nameserver 127.0.0.1\n")
        if os.fork() == 0:
            forward_frames(routes, self.rng)
            os._exit(0)

    def configure_interface(
        self, host: Host, interface: str, subnet: int, index: int, peer_index: int, default_route_options: str | None
    ) -> None:
        lines = ["link set lo up", f"link set {interface} addrgenmode none"]
        lines.append(f"link set {interface} address 02:00:00:00:0{subnet}:{index:02} txqueuelen 5000 up")
        for ipv6, prefix in ((False, "24"), (True, "64 nodad")):
            peer = self.get_address(subnet, peer_index, ipv6)
            lines.append(f"addr add {self.get_address(subnet, index, ipv6)}/{prefix} dev {interface}")
            lines.append(f"neigh add {peer} lladdr 02:00:00:00:0{subnet}:{peer_index:02} dev {interface}")
            if default_route_options:
                lines.append(f"route add default via {peer} {default_route_options}")
        host.configure_ip(*lines)

    def add_client_pool(self) -> None:
        """Make the addresses of get_pool_address local to the client host."""
        prefix = f"{self.get_address(POOL_SUBNET, 0)}/{64 if self.ipv6 else 20}"
        self.client.set_sysctl("ipv6.ip_nonlocal_bind", 1)
        self.client.configure_ip(f"route add local {prefix} dev lo")
        self.router.configure_ip(f"route add {prefix} via {self.get_address(CLIENT_SUBNET, 10)}")

    def start_capture(self, *points: str) -> None:
        """Capture at one of `points`. `middle` is the router's client-facing interface; `router` is all of them."""
        self.capture_point = self.rng.choice(points or CAPTURE_POINTS)
        host, interface = {
            "client": (self.client, "eth0"),
            "middle": (self.router, "lan0"),
            "router": (self.router, "any"),
            "server": (self.server, "eth0"),
        }[self.capture_point]
        options = f"-Z root -n -i {interface} -s 1600 -B 8192 --immediate-mode -w {self.directory}/raw.pcap"
        self.tcpdump = host.start_process("tcpdump", *options.split(), CAPTURE_FILTER, stderr=subprocess.PIPE)
        assert self.tcpdump.stderr
        if not any(b"listening on" in line for line in self.tcpdump.stderr):
            raise RuntimeError(f"tcpdump did not start on interface {interface}")

    def stop_capture(self) -> Path:
        time.sleep(0.3 + 2 * self.rtt_s)
        self.tcpdump.send_signal(signal.SIGINT)
        statistics = self.tcpdump.communicate(timeout=10)[1]
        if b"\n0 packets dropped by kernel" not in statistics:
            raise RuntimeError(f"tcpdump dropped packets: {statistics!r}")
        return self.directory / "raw.pcap"
