import json
from math import sqrt

import pytest

from tests.grading.lab import filter_criterion_ids, grade_submission, run_cli, write_files

PAYLOAD_BPS = 9_560_000
SS_HEADER = "t,lport,cc,cwnd,ssthresh,rtt_ms,rttvar_ms,rto_ms,retrans_total,bytes_acked\n"


def build_iperf3_log(seconds, rate_bps, rtts_ms, algorithm="cubic", loss_rate=0.001, port=50000, start=0):
    byte_count = int(rate_bps / 8)
    samples = [
        {"socket": 5, "seconds": 1, "bytes": byte_count, "rtt": 1000 * rtts_ms[t % len(rtts_ms)]}
        for t in range(seconds)
    ]
    totals = {
        "bytes": seconds * byte_count,
        "seconds": seconds,
        "retransmits": round(loss_rate * seconds * byte_count / 1448),
    }
    document = {
        "start": {"connected": [{"socket": 5, "local_port": port}], "timestamp": {"timesecs": 1_700_000_000 + start}},
        "intervals": [{"streams": [sample]} for sample in samples],
        "end": {"streams": [{"sender": totals, "receiver": totals}], "sender_tcp_congestion": algorithm},
    }
    return json.dumps(document).encode()


def build_ss_log(base_rtt_ms):
    """Return 20 s of a full 10 Mbit/s link whose queue reaches 82 ms, beside an idle control connection."""
    rows = (
        f"{t},49999,cubic,10,,{base_rtt_ms},1,240,,150\n"
        f"{t},50000,cubic,80,70,{base_rtt_ms + 62 + 5 * (t % 5)},1,320,{t},{t * PAYLOAD_BPS // 8}\n"
        for t in range(21)
    )
    return (SS_HEADER + "".join(rows)).encode()


def grade_logs(rubric, directory, files, *options):
    return grade_submission(rubric, write_files(directory, files), "--student", "Ann", *options)


@pytest.mark.parametrize("with_report", [False, True])
def test_ss_log_earns_part_1(tmp_path, with_report):
    files = {"a.json": build_iperf3_log(20, PAYLOAD_BPS, [110, 120])} if with_report else {}
    submission = grade_logs("lab-part1", tmp_path, files | {"ss.csv": build_ss_log(40)})
    assert (submission["passed"], submission["score"], submission["max_score"]) == (True, 11, 11)
    assert submission["criteria"]["base-rtt"]["measured"] == 40


def test_ss_log_shows_a_doubled_delay(tmp_path):
    submission = grade_logs("lab-part1", tmp_path, {"ss.csv": build_ss_log(80)})
    assert filter_criterion_ids(submission, False) == ["base-rtt", "largest-rtt"]


def test_logs_are_no_evidence_for_a_part_that_asks_for_a_capture(tmp_path):
    submission = grade_logs("lab-part2", tmp_path, {"ss.csv": build_ss_log(40)})
    assert (submission["score"], submission["problem"]) == (0, "no capture was handed in, only ss.csv")


def test_iperf3_logs_are_matched_to_the_queues_of_part_4(tmp_path):
    queues = {"a.json": [42, 45], "b.json": [700, 850], "c.json": [100, 120]}
    files = {
        name: build_iperf3_log(30, PAYLOAD_BPS, rtts, port=rtts[0], start=rtts[0] * 60) for name, rtts in queues.items()
    }
    submission = grade_logs("lab-part4", tmp_path, files)
    assert [run["file"][-6:] for run in submission["runs"]] == ["c.json", "b.json", "a.json"]
    assert submission["score"] == submission["max_score"]


def test_two_iperf3_logs_that_overlap_are_one_run_of_part_6(tmp_path):
    starts = {"a.json": 0, "b.json": 1, "c.json": 100, "d.json": 110}
    files = {n: build_iperf3_log(40, PAYLOAD_BPS / 2, [80, 120], "reno", port=t, start=t) for n, t in starts.items()}
    submission = grade_logs("lab-part6", tmp_path, files)
    assert (submission["passed"], submission["criteria"]["staggered/start-gap"]["measured"]) == (True, 10)


def test_loss_table_slope_and_working_are_on_the_feedback_page(tmp_path):
    rates = {percent: 8 * 1448 / 0.04 * sqrt(150 / percent) for percent in (0.1, 0.5, 1, 2)}
    files = {
        f"logs/{percent}.json": build_iperf3_log(20, rate, [40], "reno", percent / 100, start=int(1000 * percent))
        for percent, rate in rates.items()
    }
    write_files(tmp_path, files)
    run_cli("grade", "lab-part3-table", tmp_path / "logs", "--student", "Ann", "--out", tmp_path / "pages")
    page = (tmp_path / "pages/Ann.html").read_text(encoding="utf-8")
    assert "<td>40</td><td>1</td><td>3.55</td><td>3.55</td><td>-</td>" in page
    assert "the slope is -0.50 against the loss that was set" in page and "on log-log axes" in page
    assert "= 8 × 1448 / (40 / 1000) × sqrt(1.5 / 0.01) = 3546861" in page


def test_truncated_iperf3_log_awaits_review(tmp_path):
    submission = grade_logs("lab-part1", tmp_path, {"a.json": build_iperf3_log(20, PAYLOAD_BPS, [100])[:-200]})
    assert (submission["score"], submission["passed"], submission["needs_review"]) == (None, None, True)


def test_two_logs_given_as_arguments_are_one_submission(tmp_path):
    write_files(tmp_path, {"a.json": build_iperf3_log(20, PAYLOAD_BPS, [110, 120]), "ss.csv": build_ss_log(40)})
    submission = grade_submission("lab-part1", tmp_path / "a.json", tmp_path / "ss.csv")
    assert (submission["runs"][0]["file"], submission["score"]) == ("a.json and ss.csv", 11)


def test_copies_of_one_log_fill_one_run(tmp_path):
    files = dict.fromkeys(("a.json", "b.json", "c.json"), build_iperf3_log(30, PAYLOAD_BPS, [100, 120]))
    submission = grade_logs("lab-part4", tmp_path, files)
    assert filter_criterion_ids(submission, False) == ["fifo-1000k/capture", "codel/capture"]


def test_log_without_rtt_awaits_review(tmp_path):
    submission = grade_logs("lab-part1", tmp_path, {"a.json": build_iperf3_log(20, PAYLOAD_BPS, [0])})
    assert submission["score"] is None and "it holds no RTT" in submission["problem"]
