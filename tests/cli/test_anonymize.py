"""No output of `--anonymize` holds a real address, host name, path or file name."""

import base64
import gzip
import re
import zlib
from ipaddress import ip_address
from pathlib import Path
from random import Random

import matplotlib as mpl
import pandas as pd
import pytest

import tcpforensics
from tcpforensics.common.anonymizer import KEY_VARIABLE, Anonymizer
from tests.commands import PACKET_LOSS_PCAP, SAMPLES, run_cli, run_json
from tests.dialogue import AT_CLIENT, ROUTER, build_frames
from tests.incidents import INCIDENTS, build_capture, build_incidents

TEXT_COMMANDS = (
    *(f"analyze FILE --verbose -f {name}" for name in ("text", "markdown", "json", "csv")),
    *(f"transactions FILE --show-paths -f {name}" for name in ("table", "csv", "json")),
    *("events FILE", "events FILE -f csv", "series FILE", "explain FILE", "explain FILE --frame 6 -f json"),
    *("analyze FILE --host db.test --port 1 -f json", "locate FILE FILE", "locate FILE FILE -f json"),
    "analyze FILE --exclude-host db.test",
)
SLOW_COMMANDS = (
    *(f"analyze FILE missing.pcap -j1 -f {name}" for name in ("text", "markdown", "json", "csv")),
    *("compare FILE FILE", "compare FILE FILE -f json", "analyze FILE --html OUT.html"),
    *(f"plot FILE -k {kind} -o OUT.svg" for kind in ("overview", "waterfall")),
    *(f"{name} FILE -f parquet -o OUT.parquet" for name in ("analyze", "events")),
    "transactions FILE --show-paths -f parquet -o OUT.parquet",
)


@pytest.fixture(autouse=True)
def isolate_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)


def write_random_capture(seed):
    """Return the path of a truncated capture, and the strings that identify anything in it."""
    random = Random(seed)
    addresses = [str(ip_address(random.randrange(11 << 24, 99 << 24))) for _ in range(4)]
    addresses6 = [str(ip_address(0xFD << 120 | random.getrandbits(120))) for _ in range(2)]
    label, directory = (f"{prefix}{random.getrandbits(40):x}" for prefix in ("n", "d"))
    ipv6 = build_frames(
        AT_CLIENT + "0.04 > GET\n0.08 < ack\n9 > fin\n9 < ack", start=60, client=addresses6[0], server=addresses6[1]
    )
    path = Path(directory, "customer.pcap")
    path.parent.mkdir()
    file_header_bytes = len(build_capture())
    path.write_bytes(build_incidents(*addresses, f"{label}.test") + build_capture(ipv6)[file_header_bytes:-5])
    constants = [ROUTER, "shop.example", "db.test", "/orders", "customer", "missing.pcap"]
    return path, [*addresses, *addresses6, label, directory, *constants]


def read_output(path):
    """Return the text of a file, with the data that a page or a Parquet file holds compressed."""
    if path.suffix == ".parquet":
        return pd.read_parquet(path).to_csv()
    text = path.read_text(encoding="utf-8")
    blocks = [base64.b64decode(block) for block in re.findall(r"[>\"]\s*((?:eA|eJ|eN|eF)[\w+/=]{20,})\s*[<\"]", text)]
    assert blocks or path.suffix != ".html"
    return text + "".join(zlib.decompress(block).decode("latin-1") for block in blocks)


def find_leaks(command, path, identifiers, *options):
    with mpl.rc_context({"svg.fonttype": "none"}):
        text = run_cli(*command.replace("FILE", str(path)).split(), *options).output
    for output in Path().glob("OUT.*"):
        text += read_output(output)
        output.unlink()
    return [identifier for identifier in identifiers if identifier in text]


@pytest.mark.parametrize("seed", range(3))
def test_text_outputs_hold_no_identifier(seed):
    path, identifiers = write_random_capture(seed)
    leaks = {command: find_leaks(command, path, identifiers, "--anonymize") for command in TEXT_COMMANDS}
    assert leaks == {command: [] for command in TEXT_COMMANDS}


@pytest.mark.parametrize("command", SLOW_COMMANDS)
def test_files_and_multi_file_outputs_hold_no_identifier(command):
    assert find_leaks(command, *write_random_capture(3), "--anonymize") == []


def test_leak_search_finds_every_identifier_without_the_option():
    path, identifiers = write_random_capture(4)
    commands = ("analyze FILE -v", "transactions FILE --show-paths")
    found = {identifier for command in commands for identifier in find_leaks(command, path, identifiers)}
    assert found == set(identifiers) - {"db.test", "missing.pcap"}


def test_bulk_transfer_advice_holds_no_address():
    Path("receiver").write_bytes(gzip.decompress((SAMPLES / "packet_loss_receiver.pcap.gz").read_bytes()))
    for command in ("analyze FILE -v", "explain FILE", "locate FILE receiver"):
        assert find_leaks(command, PACKET_LOSS_PCAP, ["10.13.", "sample_pcaps"], "--anonymize") == []


def test_api_holds_no_identifier():
    path, identifiers = write_random_capture(5)
    result = tcpforensics.analyze(path, anonymize=True, show_paths=True)
    frames = (result.conclusions, result.services, result.transactions, result.flows, result.events, result.series())
    text = result._repr_html_() + str(result.capture) + "".join(frame.to_csv() for frame in frames)
    assert [identifier for identifier in identifiers if identifier in text] == []


def test_conclusions_keep_their_figures_and_filters_take_real_names():
    plain, anonymized = (
        run_json("analyze", "-", "--exclude-host", "10.9.0.1", *option, stdin=INCIDENTS)["conclusions"]
        for option in ((), ("--anonymize",))
    )
    fields = ("cause", "kind", "severity", "confidence", "side", "lost_s", "streams", "frames")
    assert sorted(repr([item[name] for name in fields]) for item in anonymized) == sorted(
        repr([item[name] for name in fields]) for item in plain
    )


def test_pseudonyms_are_stable_for_one_private_key(tmp_path, monkeypatch):
    def get_services():
        services = run_json("analyze", "-", "--anonymize", stdin=INCIDENTS)["services"]
        return {service[field] for service in services for field in ("endpoint", "name")} - {None}

    first = get_services()
    assert get_services() == first
    assert (tmp_path / "state" / "tcpforensics" / "key").stat().st_mode & 0o077 == 0
    monkeypatch.setenv(KEY_VARIABLE, "a key that the team shares")
    assert get_services().isdisjoint(first)
    monkeypatch.setenv(KEY_VARIABLE, "short")
    assert "at least 16" in run_cli("analyze", "-", "--anonymize", stdin=INCIDENTS, status=2).stderr


def test_distinct_addresses_get_distinct_pseudonyms():
    anonymizer, count = Anonymizer(b"key"), 40_000  # about six collisions are expected among the 27-bit digests
    assert len({anonymizer.anonymize_address(index.to_bytes(4)) for index in range(count)}) == count


@pytest.mark.parametrize("command", ["annotate", "follow"])
def test_commands_that_copy_packets_reject_the_option(command):
    assert "--anonymize" in run_cli(command, PACKET_LOSS_PCAP, "--anonymize", "-o", "out", status=2).stderr
