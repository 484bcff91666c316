import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

from tcpforensics.analysis.flow.causes import LIMITS
from tcpforensics.analysis.query import Query
from tcpforensics.errors import InputError
from tcpforensics.metrics import Metrics
from tcpforensics.pipeline.scan import Scan
from tcpforensics.rule_engine.rules import RuleSet, read_rule
from tcpforensics.rule_engine.toml_reader import get_builtin_directory, read_toml

SAMPLES = Path(__file__).parents[2] / "sample_pcaps"
BUILTIN_RULES = RuleSet()
CUSTOM_RULE = """\
format = 1
id = "far"
when = "min_rtt_ms > 50"
severity = "critical"
message = "Très loin: {min_rtt_ms}"

[[example]]
given = { min_rtt_ms = 80 }
fires = true
"""


def load_flows(name):
    flows = []
    Scan([SAMPLES / name], Query(), flows.append).run()
    return sorted(flows, key=lambda flow: -flow.bytes)


@pytest.fixture(scope="module")
def far_flow():
    return load_flows("slow_start.pcap.gz")[0]


def load_custom_rule(directory, content, name="mine.toml"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return RuleSet([directory])


@pytest.mark.parametrize("rule", list(BUILTIN_RULES), ids=lambda rule: rule.id)
def test_builtin_rule_is_complete_and_passes_its_examples(rule):
    document = read_toml(rule.path)
    assert document == tomllib.loads(rule.path.read_text(encoding="utf-8")), "keys must be in lower case"
    assert read_rule(rule.path).id == rule.id
    has_condition = not rule.is_fallback or "alarm_when" in document
    assert {example["fires"] for example in document["example"]} == ({True, False} if has_condition else {True})
    assert "conclusion" in document or (rule.get_strings("why") and rule.references)
    assert rule.get_strings("fix") or rule.severity == "ok"
    assert rule.is_fallback or not rule.when.is_true(defaultdict(lambda: None))


def test_every_file_is_loaded_and_every_verdict_has_a_text():
    kinds = ("verdicts", "findings", "conclusions")
    files = {path for name in kinds for path in get_builtin_directory(name).iterdir()}
    assert {rule.path for rule in BUILTIN_RULES} == files
    assert all(BUILTIN_RULES.get_verdict_rules(limit)[-1].is_fallback for limit in LIMITS)


@pytest.mark.parametrize(
    ("sample", "says", "findings"),
    [
        ("bufferbloat.pcap.gz", "fills the link (2.96 Mbit/s of data on 3.1 Mbit/s)", {"bufferbloat"}),
        ("packet_loss.pcap", "(32 of 1,209;", set()),
        ("receive_window.pcap.gz", "85.6 kB ÷ 94.8 ms = 7.22 Mbit/s", set()),
        ("receiver_application.pcap.gz", "a zero window for 5.", {"zero_window"}),
        ("nagle_delayed_ack.pcap.gz", "a round trip of 12.4 ms plus 43", set()),
        ("round_trips.pcap.gz", "74 exchanges ×", set()),
        ("connection_failed.pcap.gz", "2 attempts (SYNs)", {"connection_unanswered"}),
    ],
)
def test_verdict_message_includes_its_calculation(sample, says, findings):
    diagnosis = BUILTIN_RULES.diagnose_flow(load_flows(sample)[0])
    assert says in diagnosis.verdict.message
    assert {finding.rule for finding in diagnosis.findings} >= findings


def test_iperf3_control_connection_and_closing_reset_are_not_faults():
    data, *control = load_flows("lab/part3.pcap.gz")
    assert [BUILTIN_RULES.diagnose_flow(flow).severity for flow in control] == ["ok", "ok"]
    assert BUILTIN_RULES.diagnose_flow(data).unsuppressed_findings == []


def test_steady_transfer_has_no_limit_change():
    assert Metrics(load_flows("timeouts.pcap.gz")[0])["earlier_limit"] is None


@pytest.mark.parametrize(
    "content",
    [
        CUSTOM_RULE.encode(),
        CUSTOM_RULE.replace("\n", "\r\n").encode(),
        CUSTOM_RULE.replace("when", "When")
        .replace("critical", "CRITICAL")
        .replace("min_rtt_ms", "Min_RTT_ms")
        .encode(),
        CUSTOM_RULE.replace("format = 1\n", "").encode(),
    ],
    ids=["plain", "CRLF", "letter case", "no format"],
)
def test_rule_loads_with_any_line_ending_and_case(tmp_path, far_flow, content):
    diagnosis = load_custom_rule(tmp_path, content, "Mine.TOML").diagnose_flow(far_flow)
    assert diagnosis.findings[0][:4] == ("far", "critical", "Far", "Très loin: 96.3 ms")
    assert diagnosis.severity == "critical"


@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["no BOM", "BOM"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("comment", ["", "\n", "#\n", "#Āé\n"])
def test_rule_loads_in_any_unicode_encoding(tmp_path, bom, encoding, comment):
    rules = load_custom_rule(tmp_path, (bom + comment + CUSTOM_RULE).encode(encoding))
    assert rules.findings[0].get_strings("message") == ["Très loin: {min_rtt_ms}"]


def test_unused_keys_of_a_disabled_rule_are_not_validated(tmp_path):
    rules = load_custom_rule(tmp_path, 'id = "reset"\nenabled = false\nmessage = 3\n[example]\nfires = 1')
    assert "reset" not in [rule.id for rule in rules]


def test_rule_overrides_or_disables_the_rule_with_the_same_id(tmp_path, far_flow):
    rules = load_custom_rule(tmp_path, 'id = "limit.slow_start"\nverdict = "slow_start"\nmessage = "Mine."')
    assert rules.diagnose_flow(far_flow).verdict.message == "Mine."
    rules = load_custom_rule(tmp_path, 'id = "limit.slow_start"\nenabled = false')
    assert rules.diagnose_flow(far_flow).verdict.title == "Limited by slow start"
    rules = load_custom_rule(tmp_path, 'id = "bufferbloat"\nenabled = false')
    assert "bufferbloat" not in [rule.id for rule in rules]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (CUSTOM_RULE.replace("> 50", "> 50 and loss_rat"), "did you mean 'loss_rate'"),
        (CUSTOM_RULE.replace("{min_rtt_ms}", "{rtt_min}"), "message: in 'rtt_min'"),
        (CUSTOM_RULE.replace("severity", "severty"), "did you mean 'severity'"),
        (CUSTOM_RULE.replace("critical", "error"), "choose from ok, info"),
        (CUSTOM_RULE.replace("format = 1", "format = 2"), "format 2"),
        (CUSTOM_RULE.replace("= 80", "= 8"), "example 1 should fire"),
        (CUSTOM_RULE.replace('"min_rtt_ms > 50"', "3"), "'when' must be text"),
        ("fix = ['a', 3]\n" + CUSTOM_RULE, "'fix[1]' must be text in quotes, got ['a', 3]"),
        (CUSTOM_RULE.replace("[[example]]", "[example]"), "'example' must be a list"),
        (CUSTOM_RULE.replace("fires = true", ""), "example 1: the key 'fires' is missing"),
        (CUSTOM_RULE.replace("fires", "fire"), "did you mean 'fires'"),
        (CUSTOM_RULE.replace("= 80", "= nan"), "finite number or boolean, got nan"),
        (CUSTOM_RULE.replace("message", "why"), "'message' is missing"),
        (CUSTOM_RULE.replace('"far"', '"=cmd()"'), "the id"),
        (CUSTOM_RULE + "Fires = false", "twice"),
        (CUSTOM_RULE.encode("latin-1"), "line 5 is not UTF-8"),
        ("when = ", "not valid TOML"),
        ("when =\u00a0'true'", "xa0'true'"),
        ("", "'when' is missing"),
        ("why = " + "[" * 5000, "nests"),
        ("a." * 100_000 + "a = 1", "nests"),
        ("#" * 300_000, "256 KiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_rule_is_rejected_with_path_and_reason(tmp_path, content, reason):
    with pytest.raises(InputError, match=r"mine\.toml") as error:
        load_custom_rule(tmp_path, content)
    assert reason in str(error.value)


def test_directory_without_rules_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"holds 0 \.toml files"):
        RuleSet([tmp_path])


def test_documented_rule_example_matches(tmp_path):
    manual = (SAMPLES.parent / "docs" / "rules.md").read_text(encoding="utf-8")
    rules = load_custom_rule(tmp_path, manual.split("```toml\n")[1].split("```")[0])
    finding = rules.diagnose_flow(load_flows("packet_loss.pcap")[0]).findings[0]
    assert finding.message == "1.7 MB went at 1.08 Mbit/s; we pay for 5 Mbit/s. 32 segments were lost."
