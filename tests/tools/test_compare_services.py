from collections import Counter
from random import Random

import pytest

from tcpforensics.conclusions.capture_evidence import ServiceSummary
from tcpforensics.tools.compare.service_changes import CaptureOutcome, compare_outcomes
from tcpforensics.tools.compare.significance import compute_rank_p_value, compute_share_p_value
from tcpforensics.tracking.transaction import get_bucket
from tests import packets as p
from tests.commands import run_cli, run_json
from tests.live_replay import build_dns_query, build_http_exchanges


def write_captures(directory, *captures):
    paths = [directory / "before.pcap", directory / "after.pcap"]
    for path, frames in zip(paths, captures, strict=True):
        path.write_bytes(p.build_pcap(frames))
    return paths


def build_service(times, endpoint="10.0.0.2:80", name=None):
    histogram = frozendict(Counter(map(get_bucket, times)))
    return ServiceSummary(endpoint, name, request_count=len(times), response_times=histogram, max_response_s=max(times))


def compare_services(before, after):
    return compare_outcomes(CaptureOutcome(before, ()), CaptureOutcome(after, ())).services


def test_p_values_match_hand_computed_ones():
    assert compute_share_p_value(4, 4, 0, 4) == pytest.approx(2 / 70)
    assert compute_share_p_value(1, 4, 3, 4) == pytest.approx(2 * 17 / 70)
    assert compute_share_p_value(0, 10, 0, 10) == 1
    # U = 0 for 5 against 5: z = 12 / sqrt(25 * 11 / 12)
    assert compute_rank_p_value(Counter(range(5)), Counter(range(5, 10))) == pytest.approx(0.01219, abs=1e-5)
    assert compute_rank_p_value({1: 9}, {1: 9}) == 1


@pytest.mark.parametrize(("ratio", "low", "high"), [(1, 0, 0.07), (2, 0.97, 1)])
def test_noise_is_rarely_significant_and_a_doubling_nearly_always(ratio, low, high):
    random = Random(ratio)

    def draw_service(scale):
        return [build_service([scale * random.lognormvariate(-3, 0.5) for _ in range(40)])]

    changes = [compare_services(draw_service(ratio), draw_service(1))[0] for _ in range(200)]
    assert low <= sum(change.is_significant for change in changes) / len(changes) <= high


def test_fixed_tail_is_significant_although_the_median_is_unchanged():
    (change,) = compare_services([build_service([0.01] * 190 + [2] * 10)], [build_service([0.01] * 200)])
    assert (change.median_s.change, change.slow_share.change) == ("noise", "better")


def test_service_that_moved_is_paired_by_name():
    other = build_service([0.01], "10.0.0.9:80")
    before, after = (build_service([0.01], f"10.0.0.{number}:80", "shop.example") for number in (2, 3))
    assert {(item.before, item.after) for item in compare_services([before, other], [after, other])} == {
        (before, after),
        (other, other),
    }


def test_fix_is_reported_by_service_and_conclusion(tmp_path):
    paths = write_captures(tmp_path, build_http_exchanges([1.5] * 8, 2), build_http_exchanges([0.01] * 8))
    document = run_json("compare", *paths)
    (service,), (conclusion,) = document["services"], document["conclusions"]
    assert (service["before"]["p50_s"], service["after"]["p50_s"]) == pytest.approx((1.511, 0.021), rel=0.02)
    assert (service["median_s"]["change"], conclusion["status"], len(document["runs"])) == ("better", "gone", 2)
    assert run_json("compare", *paths[::-1])["conclusions"][0]["status"] == "new"


def test_one_request_proves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TCPFORENSICS_ANONYMIZE_KEY", "k" * 16)
    paths = write_captures(tmp_path, build_http_exchanges([1.5]), build_http_exchanges([0.01]))
    assert "too few samples to rule out chance" in " ".join(run_cli("compare", *paths).stdout.split())
    for output_format in ("text", "json", "csv"):
        output = run_cli("compare", *paths, "--anonymize", "--format", output_format).output
        assert not any(text in output for text in ("10.0.0.", "shop.example", "before.pcap"))


def test_fault_of_a_service_that_is_absent_afterwards_is_untested(tmp_path):
    paths = write_captures(tmp_path, [build_dns_query(0), build_dns_query(2)], build_http_exchanges([0.01]))
    assert [item["status"] for item in run_json("compare", *paths)["conclusions"]] == ["untested"]
