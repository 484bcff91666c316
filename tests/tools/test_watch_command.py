import json
import os
import re
import select
import signal
import stat

import pytest

from tcpforensics.capture.live_input import FileRingInput
from tcpforensics.pipeline.alerts import Alert
from tcpforensics.pipeline.capture_analyzer import select_conclusions
from tcpforensics.tools.watch.packet_saver import PacketSaver
from tests import packets as p
from tests.commands import get_error_line, run_json, spawn_cli
from tests.live_replay import LiveReplay, build_http_exchange, build_http_exchanges, split_capture

HANG = p.build_pcap(build_http_exchange(0, None))
SLOW_ANSWER = p.build_pcap(build_http_exchanges([0.01, 1.2]))
TIMEOUT_S = 60
MAX_SCREEN_BYTES = 50_000


def read_terminal(descriptor):
    assert select.select([descriptor], [], [], TIMEOUT_S)[0]
    return os.read(descriptor, 4096)


def test_open_pipe_reports_a_hang_saves_it_and_prints_the_report_on_interrupt(tmp_path):
    with spawn_cli("watch", "-", "--format", "json", "--save", tmp_path / "faults") as process:
        process.stdin.write(HANG)
        process.stdin.flush()
        alert = json.loads(process.stdout.readline())
        assert (alert["event"], alert["cause"], alert["endpoint"]) == ("started", "no_answer", "10.0.0.2:80")
        assert p.read_records(alert["saved"]) == p.read_records(HANG)
        assert stat.S_IMODE(os.stat(alert["saved"]).st_mode) == 0o600
        process.send_signal(signal.SIGINT)
        (line,) = process.stdout.readlines()
        assert process.wait(TIMEOUT_S) == 0
    assert json.loads(line)["capture"]["frames"] == 4


def test_closed_pipe_prints_one_anonymized_line_for_each_fault():
    process = spawn_cli("watch", "-", "--anonymize", env={"TCPFORENSICS_ANONYMIZE_KEY": "k" * 16})
    (line,) = process.communicate(SLOW_ANSWER, TIMEOUT_S)[0].decode().splitlines()
    assert "UTC  WARNING" in line
    assert "slow to answer 1 of 2 requests [slow_answer]" in line
    assert "10.0.0." not in line
    assert "shop.example" not in line


def test_terminal_shows_the_services_of_a_growing_file(tmp_path):
    (tmp_path / "live.pcap").write_bytes(SLOW_ANSWER[:100])
    master_fd, slave_fd = os.openpty()
    with spawn_cli("watch", tmp_path / "live.pcap", stdout=slave_fd, env={"TERM": "xterm"}) as process:
        os.close(slave_fd)
        try:
            screen = read_terminal(master_fd)
            with open(tmp_path / "live.pcap", "ab") as file:
                file.write(SLOW_ANSWER[100:])
            while not re.search(rb"slow to answer.*p95.*shop.example \(10.0.0.2:80\) +2 +0 ", screen, re.S):
                screen += read_terminal(master_fd)
                assert len(screen) < MAX_SCREEN_BYTES
        finally:
            process.terminate()
    os.close(master_fd)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "No such file"),
        (["."], "is a directory"),
        (["a", "b"], "one ring"),
        (["a", "--save-limit", 5], "needs --save"),
        (["a", "--save", "out", "--anonymize"], "cannot be anonymized"),
        (["a"], "not a capture"),
    ],
)
def test_invalid_input_is_a_one_line_error(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TCPFORENSICS_ANONYMIZE_KEY", "k" * 16)
    (tmp_path / "a").write_text("no capture\n" * 100)
    assert message in get_error_line("watch", *arguments)


def read_available(source):
    data, buffer = b"", memoryview(bytearray(7))
    while count := source.poll_data(buffer):
        data += buffer[:count]
    return data


def test_ring_is_read_in_the_order_of_writing_and_wraps(tmp_path):
    def write_file(number, content, time):
        (tmp_path / f"ring.pcap{number}").write_bytes(content)
        os.utime(tmp_path / f"ring.pcap{number}", (time, time))

    for number, content, time in ((0, b"third ", 3), (1, b"first ", 1), (2, b"second ", 2)):
        write_file(number, content, time)
    warnings = []
    with FileRingInput([str(tmp_path / "ring.pcap")], warnings.append) as source:
        assert read_available(source) == b"first second third "
        write_file(0, b"third and more ", 4)
        write_file(1, b"fourth ", 5)
        write_file(2, b"fifth ", 6)
        assert (read_available(source), warnings) == (b"and more fourth fifth ", [])
        write_file(2, b"restarted", 7)
        assert (read_available(source), len(warnings)) == (b"restarted", 1)


def test_saved_files_stay_within_the_limit_and_keep_the_rare_cause(tmp_path):
    (tmp_path / "other.pcapng").write_bytes(b"not ours")
    (conclusion,) = select_conclusions(LiveReplay(build_http_exchange(0, 1)).result.conclusions, ["slow_answer"])
    saver, frames = PacketSaver(str(tmp_path), 40_000, [], pytest.fail), build_http_exchanges([0.01] * 200)
    header, *chunks = split_capture(frames)
    saver.add_data(memoryview(header[1]))
    for count, (time, data) in enumerate(chunks, 1):
        saver.add_data(memoryview(data))
        if count % 9 == 0:
            cause = "rare" if count == 45 else "frequent"
            saver.copy_frames(count)
            saver.save_alerts([Alert("started", time, conclusion._replace(cause=cause))] * (count % 45 == 0), time)
            assert sum(path.stat().st_size for path in tmp_path.glob("watch-*")) <= 40_000
    saver.close()
    (rare,) = tmp_path.glob("*-rare-*")
    assert p.read_records(rare)[0].time < frames[44].time < p.read_records(rare)[-1].time
    assert p.read_records(max(tmp_path.glob("*-frequent-*")))[-1] == p.read_records(p.build_pcap(frames))[-1]
    assert run_json("analyze", rare)["capture"]["warnings"] == []
    assert (tmp_path / "other.pcapng").exists()
