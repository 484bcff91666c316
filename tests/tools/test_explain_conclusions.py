import pytest

from tests import packets as p
from tests.commands import run_cli, run_json
from tests.live_replay import build_dns_query, build_http_exchange

CAPTURE = p.build_pcap([*build_http_exchange(0, 2), build_dns_query(3), build_dns_query(5, identifier=2)])


@pytest.mark.parametrize(("frame", "causes"), [(1, []), (3, ["slow_answer"]), (5, ["slow_answer"]), (10, ["slow_dns"])])
def test_frame_carries_the_conclusions_that_cite_it(frame, causes):
    record = run_json("explain", "-", "--frame", frame, stdin=CAPTURE)["frame"]
    assert [conclusion["cause"] for conclusion in record["conclusions"]] == causes
    text = run_cli("explain", "-", "--frame", frame, stdin=CAPTURE).stdout
    assert (f"Evidence for {causes[0]}" if causes else "nothing is unusual") in text
