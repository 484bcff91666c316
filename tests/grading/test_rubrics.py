import pytest

from benchmarks.impairments import impair_capture
from tcpforensics.grading.rubric import list_builtin_rubrics, resolve_rubric_path
from tests.grading.lab import (
    PART2,
    PART3,
    PART3_80MS,
    PART6,
    PASSING_CAPTURE,
    SAMPLES,
    filter_criterion_ids,
    grade_submission,
    run_cli,
    write_files,
)

FORMAT_1_RUBRIC = """
format = 1
title = "Mine"
graphs = ["rtt"]
first_loss = true
[setup]
rtt_ms = 40
mss = 1000  # a rubric's own name hides a metric's
algorithm = "Reno"
[derived]
twice_ms = "2 * rtt_ms"
[[run]]
id = "near"
title = "Near"
[[run]]
id = "far"
required = false
setup = { rtt_ms = 80 }
[[criterion]]
id = "rtt"
title = "RTT of {rtt_ms}"
points = 2.5
essential = true
measured = "min_rtt_ms"
expected = "twice_ms / 2"
within = 2
[[criterion.slip]]
when = "measured > high"
say = "Too far."
[[criterion]]
id = "cc"
runs = ["near"]
measured = "congestion_control"
expected = "algorithm"
[[criterion]]
id = "doubt"
measured = "mss"
unit = "size"
at_least = 1
at_most = 1200
review_if = "flows == 1"
review = "Look at {measured}."
[[answer]]
title = "RTT"
predicted = "rtt_ms"
measured = "min_rtt_ms"
"""
MINIMAL_RUBRIC = "[setup]\nrtt_ms = 40\n[[criterion]]\nid = 'rtt'\nmeasured = 'min_rtt_ms'\nat_most = '1.1 * rtt_ms'\n"


@pytest.mark.parametrize(("rubric", "capture"), [("lab-part2", PART2), ("lab-part3", PART3), ("lab-part6", PART6)])
def test_correct_submission_gets_max_score(rubric, capture):
    submission = grade_submission(rubric, capture)
    assert (filter_criterion_ids(submission, False), filter_criterion_ids(submission, None)) == ([], [])
    assert submission["passed"]
    assert submission["score"] == submission["max_score"]


def test_doubled_delay_fails_only_base_rtt_with_hint():
    submission = grade_submission("lab-part3", PART3_80MS)
    assert filter_criterion_ids(submission, False) == ["base-rtt"]
    rtt = submission["criteria"]["base-rtt"]
    assert (rtt["expected"], round(rtt["measured"])) == (40, 80)
    assert rtt["message"].startswith("RTT is 80 ms, not 40: the delay is set for each direction")
    assert submission["score"] == submission["max_score"] - 1


def test_setup_overrides_change_expected_values():
    assert grade_submission("lab-part3", PART3_80MS, "--set", "RTT_ms=80")["passed"]
    criteria = grade_submission("lab-part2", PART3, "--set", "rate_mbit=20")["criteria"]
    assert criteria["sawtooth-top"]["expected"] == pytest.approx((100_000 + 102_400) / 1514)


@pytest.mark.parametrize(("percent", "passed"), [(0.1, False), (0.35, None), (1, True), (1.4, None), (3, False)])
def test_loss_tolerance_depends_on_loss_count(percent, passed):
    """The sample lost 19 of 2,553 segments."""
    criteria = grade_submission("lab-part3", PART3, "--set", f"loss_percent={percent}")["criteria"]
    assert criteria["loss-rate"]["passed"] is passed


def test_undetermined_criterion_fails_nobody_and_earns_nothing_until_awarded(tmp_path):
    rubric = (
        write_files(tmp_path, {"r.toml": MINIMAL_RUBRIC.replace("min_rtt_ms", "bottleneck_bps").encode()}) / "r.toml"
    )
    submission = grade_submission(rubric, PART3)
    assert filter_criterion_ids(submission, None) == ["rtt"]
    assert (submission["passed"], submission["score"], submission["review_points"]) == (True, 0, 1)
    submission = grade_submission(rubric, PART3, "--review", "award")
    assert (submission["score"], submission["review_points"], submission["needs_review"]) == (1, 0, False)


@pytest.mark.parametrize(("rubric", "settings"), [("lab-part2", ()), ("lab-part3", ("rtt_ms=20", "seconds=9"))])
def test_another_experiment_earns_nothing(rubric, settings):
    submission = grade_submission(rubric, PART3, *(f"--set={setting}" for setting in settings))
    assert (submission["passed"], submission["score"], submission["review_points"]) == (False, 0, 0)
    assert "earns nothing" in submission["runs"][0]["rejection"]


@pytest.mark.parametrize("rubric", list_builtin_rubrics())
def test_unrelated_capture_scores_zero(rubric, tmp_path):
    one_way = write_files(tmp_path, {"a.pcap": impair_capture(PASSING_CAPTURE, "data-only")}) / "a.pcap"
    for capture in (SAMPLES / "mtu_black_hole.pcap.gz", one_way):
        submission = grade_submission(rubric, capture)
        assert (submission["passed"], submission["score"]) == (False, 0)


def test_missing_required_run_fails_submission():
    submission = grade_submission("lab-part6", PART6, "--student", "Ann")
    assert filter_criterion_ids(submission, False) == ["together/capture"]
    assert 2 * submission["score"] == submission["max_score"]


def test_format_1_rubric_is_fully_supported(tmp_path):
    rubric = write_files(tmp_path, {"mine.toml": FORMAT_1_RUBRIC.encode()}) / "mine.toml"
    submission = grade_submission(rubric, PART3_80MS, PART3, "--student", "Ann")
    assert [(entry["id"], entry["file"]) for entry in submission["runs"]] == [
        ("near", PART3.name),
        ("far", PART3_80MS.name),
    ]
    assert filter_criterion_ids(submission, True) == ["near/rtt", "near/cc", "far/rtt"]
    assert submission["criteria"]["near/doubt"]["message"] == "Look at 1,000."
    assert (submission["score"], submission["review_points"], submission["max_score"]) == (3.5, 1, 4.5)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.upper().encode(),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "upper case"],
)
def test_rubric_accepts_encoding_newline_and_case_variants(tmp_path, save):
    rubric = write_files(tmp_path, {"r.toml": save(MINIMAL_RUBRIC)}) / "r.toml"
    assert filter_criterion_ids(grade_submission(rubric, PART3_80MS), False) == ["rtt"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 2\n" + MINIMAL_RUBRIC, "format 2"),
        (MINIMAL_RUBRIC.replace("min_rtt_ms", "min_rt_ms"), "did you mean 'min_rtt_ms'"),
        (MINIMAL_RUBRIC.replace("at_most", "atmost"), "did you mean 'at_most'"),
        (MINIMAL_RUBRIC.replace("= 40", "= '40 ms'"), "rtt_ms = '40 ms'; write numbers without quotes or units"),
        (MINIMAL_RUBRIC.replace("= 40", "= 40ms"), "line 2"),
        (MINIMAL_RUBRIC.replace("[[criterion]]", "[criterion]"), "double brackets"),
        (MINIMAL_RUBRIC.replace("at_most", "within"), "give 'expected'"),
        (MINIMAL_RUBRIC + "points = nan", "'points' must be from 0"),
        (MINIMAL_RUBRIC + MINIMAL_RUBRIC.partition("40\n")[2], "two criteria have the id 'rtt'"),
        (MINIMAL_RUBRIC + "[[criterion]]\n" * 100, "limit of 100"),
        (MINIMAL_RUBRIC + "#" * 300_000, "limit of 256 KiB"),
        ("[[criterion]]\nid = 'cc'\nmeasured = 'congestion_control'\nexpected = '\"renno\"'", "did you mean 'reno'"),
        (MINIMAL_RUBRIC + "essential = 1", "criterion 1: 'essential' must be true or false, got 1"),
        (MINIMAL_RUBRIC + "[[answer]]\nmeasured = 1", "answer 1: the key 'title' is missing"),
        (MINIMAL_RUBRIC + "slip = [{ wen = true, say = 'a' }]", "slip 1: unknown key 'wen'; did you mean 'when'"),
        (MINIMAL_RUBRIC + "[[question]]\nid='a'\ntitle='A'\nmeasured='ack_steps'", "needs a 'column'"),
        (MINIMAL_RUBRIC + "[[question]]\nid='a'\ntitle='{mss}'\nmeasured='mss'", "no metric is called 'mss'"),
        (MINIMAL_RUBRIC + "[[answer]]\ntitle='A'\nmeasured='mss'\nrows=2", "need a table in 'measured'"),
        ("", "no [[criterion]]"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_rubric_reports_cause(tmp_path, text, cause):
    result = run_cli("grade", write_files(tmp_path, {"r.toml": text.encode()}) / "r.toml", PART3)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_builtin_rubric_lookup_ignores_case_and_show_prints_it():
    assert run_cli("grade", "Lab-Part3", "--show").stdout_bytes == resolve_rubric_path("lab-part3").read_bytes()
    assert "did you mean 'lab-part3'" in run_cli("grade", "labpart3", PART3).stderr
    assert "name the rubric first" in run_cli("grade", PART3, "lab-part3").stderr


@pytest.mark.parametrize(
    ("rubric", "name", "first_failure"),
    [
        ("lab-part1", "part1", None),
        ("lab-part2", "part2-wrong-cubic", "congestion-control"),
        ("lab-part2", "part2-wrong-rate", "link-rate"),
        ("lab-part2", "part2-wrong-short", "duration"),
        ("lab-part3", "part3-wrong-lossless", "loss-rate"),
        ("lab-part3-table", "part3-table-cubic-80ms-1", None),
        ("lab-part4", "part4-codel", None),
        ("lab-part4", "part4-fifo-1000k", None),
        ("lab-part5", "part5", None),
        ("lab-part7", "part7-bbr", None),
        ("lab-part7", "part7-one-write", None),
        ("lab-part7", "part7-split", None),
        ("lab-part7", "part7-split-nodelay", None),
    ],
)
def test_course_captures(shared_directory, rubric, name, first_failure):
    if not (capture := shared_directory / "lab" / f"{name}.middle.pcap.gz").exists():
        pytest.skip("--shared-directory has no course recordings")
    assert next(iter(filter_criterion_ids(grade_submission(rubric, capture), False)), None) == first_failure
