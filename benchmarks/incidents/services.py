"""nginx, sshd, PostgreSQL and dnsmasq, each started inside a scenario's namespaces."""

import subprocess
import time
from pathlib import Path

from benchmarks.incidents.backend import Backend, build_payload
from benchmarks.incidents.host import Host
from benchmarks.incidents.lab import SERVER_NAME, SERVER_SUBNET, Lab

BACKEND_PORT = 3000
POSTGRES_PORT = 5432
SSH_PORT = 22
SSH_USER = "deploy"


def get_postgres_program(name: str) -> Path:
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


def create_assets(directory: Path) -> None:
    """Generate the temporary certificate, SSH keys and database cluster that all scenarios of a run use."""
    directory.chmod(0o777)
    certificate = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout tls.key -out tls.crt"
        f" -subj /CN={SERVER_NAME} -addext subjectAltName=DNS:{SERVER_NAME}"
    )
    subprocess.run(certificate.split(), cwd=directory, check=True, capture_output=True)
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", directory / name], check=True)
    initdb = [str(get_postgres_program("initdb")), "-D", "cluster", "-A", "trust", "--no-sync", "--wal-segsize=1"]
    subprocess.run(initdb, cwd=directory, user="postgres", check=True, capture_output=True)
    (directory / "cluster/pg_hba.conf").write_text("local all all trust\nhost all all all trust\n")


def wait_for_listener(host: Host, port: int) -> None:
    for _ in range(400):
        with host.enter_namespace():
            tables = "".join(Path(f"/proc/thread-self/net/{name}").read_text() for name in ("tcp", "tcp6"))
        if any(f":{port:04X} " in line and " 0A " in line for line in tables.splitlines()):
            return
        time.sleep(0.05)
    raise TimeoutError(f"no listener on port {port} after 20 s")


def create_static_file(lab: Lab, name: str, size: int) -> Path:
    path = lab.directory / "static" / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(build_payload(size))
    return path


def start_nginx(lab: Lab, listen_options: str = "", directives: str = "", on_router: bool = False) -> Backend:
    """Serve /static/ from files and proxy other paths to the returned backend, which is on the server host."""
    backend = Backend(lab.server, BACKEND_PORT)
    upstream = "127.0.0.1"
    if on_router:
        upstream = f"[{lab.get_server_address()}]" if lab.ipv6 else lab.get_server_address()
        lab.write_system_file("hosts", f"{lab.get_address(1, 1)} {SERVER_NAME}\n")
    temporary_paths = "".join(
        f"{kind}_temp_path {lab.directory}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    )
    configuration = lab.directory / "nginx.conf"
    configuration.write_text(f"""
        daemon off; master_process off; user root; pid {lab.directory}/nginx.pid; error_log stderr emerg; events {{}}
        http {{
          {temporary_paths} access_log off; client_max_body_size 0;
          ssl_certificate {lab.asset_directory}/tls.crt; ssl_certificate_key {lab.asset_directory}/tls.key;
          ssl_protocols TLSv1.2 {"TLSv1.3" if lab.rng.random() < 0.7 else ""};
          upstream backend {{ server {upstream}:{BACKEND_PORT} max_fails=0; keepalive 16; }}
          server {{
            listen [::]:{lab.port} ipv6only=off {"ssl" if lab.tls else ""} {listen_options};
            proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off; {directives}
            location /static/ {{ root {lab.directory}; }}
            location / {{ proxy_pass http://backend; }}
          }}
        }}""")
    host = lab.router if on_router else lab.server
    host.start_process("nginx", "-c", configuration)
    wait_for_listener(host, lab.port)
    return backend


def start_sshd(lab: Lab, directives: str = "UseDNS no") -> None:
    lab.write_system_file(
        "passwd",
        f"root:*:0:0::/:/bin/sh\nsshd:*:103:65534::/run/sshd:/bin/false\n{SSH_USER}:*:2000:65534::/run:/bin/sh\n",
    )
    Path("/run/sshd").mkdir()
    configuration = lab.directory / "sshd_config"
    configuration.write_text(
        f"HostKey {lab.asset_directory}/host_key\nAuthorizedKeysFile {lab.asset_directory}/user_key.pub\n"
        f"StrictModes no\nPidFile none\nPasswordAuthentication no\nLogLevel QUIET\nKexAlgorithms curve25519-sha256\n"
        f"Subsystem sftp internal-sftp\n{directives}\n"
    )
    lab.server.start_process("/usr/sbin/sshd", "-D", "-e", "-f", configuration)
    wait_for_listener(lab.server, SSH_PORT)


def start_postgres(lab: Lab) -> None:
    cluster = lab.directory / "cluster"
    subprocess.run(["cp", "-a", lab.asset_directory / "cluster", cluster], check=True)
    settings = ["listen_addresses=*", "unix_socket_directories=", "shared_buffers=4MB", "fsync=off", "jit=off"]
    settings += ["dynamic_shared_memory_type=mmap", "autovacuum=off"]
    if lab.tls:
        for name in ("tls.crt", "tls.key"):
            subprocess.run(["install", "-m600", "-opostgres", lab.asset_directory / name, cluster], check=True)
        settings += ["ssl=on", "ssl_cert_file=tls.crt", "ssl_key_file=tls.key"]
    arguments = [get_postgres_program("postgres"), "-D", cluster, *(f"--{setting}" for setting in settings)]
    lab.server.start_process(*arguments, user="postgres", stderr=subprocess.DEVNULL)
    wait_for_listener(lab.server, POSTGRES_PORT)
    time.sleep(1.5)


def start_dnsmasq(lab: Lab, addresses: list[str], dead_resolver_count: int = 0, timeout_s: int = 5) -> None:
    """Resolve SERVER_NAME to `addresses`. resolv.conf lists `dead_resolver_count` silent resolvers first."""
    resolvers = [lab.get_address(SERVER_SUBNET, 53 + index, False) for index in range(dead_resolver_count + 1)]
    lab.server.configure_ip(*(f"addr add {resolver}/24 dev eth0" for resolver in resolvers))
    lab.router.configure_ip(*(f"neigh add {resolver} lladdr 02:00:00:00:02:20 dev wan0" for resolver in resolvers))
    for resolver in resolvers[:-1]:
        lab.server.add_firewall_rules("input", f"ip daddr {resolver} drop")
    options = ["-k", "-C", "/dev/null", "--no-resolv", "--no-hosts", "--pid-file=", "--user=root", "--local=/test/"]
    lab.server.start_process("dnsmasq", *options, *(f"--host-record={SERVER_NAME},{address}" for address in addresses))
    lab.write_system_file("hosts", "127.0.0.1 localhost\n")
    servers = "".join(f"nameserver {resolver}\n" for resolver in resolvers)
    lab.write_system_file("resolv.conf", f"{servers}options timeout:{timeout_s}\n")
    wait_for_listener(lab.server, 53)
