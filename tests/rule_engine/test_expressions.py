import weakref
from itertools import product

import pytest

from tcpforensics.common import units
from tcpforensics.errors import InputError
from tcpforensics.rule_engine.expressions import Expression
from tcpforensics.rule_engine.templates import ConditionalTemplate, Template

VALUES = {"loss_rate": 0.0123, "goodput_bps": 4_524_671, "rtt_ms": 40.12, "one": 1, "zero": 0, "name": "reno"}
VALUES |= {"gone": None, "dst_port": 5201, "later_limit": "packet_loss", "limit": "policer", "brace": "{one}"}
VALUES |= {"empty": ""}


def parse_expression(text):
    return Expression(text, VALUES, "mine.toml: when")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("one + 2 * 3", 7),
        ("0.01 < loss_rate < 0.02", True),
        ("0 < one < zero", False),
        ("zero < one and not zero and (one and 2 > one)", True),
        ("name in ('reno', 'cubic')", True),
        ("name == 'Reno' and name in ('RENO',)", True),
        ("name not in ['reno']", False),
        ("LOSS_RATE > 0 and True and not false", True),
        ("one > 0\n   and zero == 0", True),
        ("max(one, 3) + abs(-1) + sqrt(4) + round(1.26, 1)", 7.3),
        ("'a' if zero else 'b'", "b"),
        ("default(gone, 5)", 5),
        ("known(gone)", False),
        ("gone > 1 or one", True),
        ("gone > 1 and zero", False),
    ],
)
def test_expression_values(text, value):
    assert parse_expression(text).compute_value(VALUES) == value
    assert parse_expression(text).is_true(VALUES) == bool(value)


@pytest.mark.parametrize(
    "text",
    [
        "gone", "gone > 1", "gone != 1", "not gone", "not (gone > 1)", "gone + 1 > 0", "one and gone < 1",
        "zero or gone", "1 if gone else 2", "max(gone, 1)", "gone not in (1, 2)", "0 < gone < 2", "one / zero",
        "sqrt(-1)", "name > 1", "name * 1000000000", "9 ** 9 ** 9", "(-8) ** 0.5", "1e308 * 10", "round(1, name)",
    ],
)  # fmt: skip
def test_undefined_expression_is_none_and_does_not_match(text):
    assert parse_expression(text).compute_value(VALUES) is None
    assert not parse_expression(text).is_true(VALUES)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("zero and los_rate > 1", "did you mean 'loss_rate'"),
        ("name == cubic", "put words in quotes"),
        ("limit in ('policer', 'packetloss')", "did you mean 'packet_loss'"),
        ("name.upper", "only metrics"),
        ("name[0]", "only metrics"),
        ("[one for one in name]", "only metrics"),
        ("open('x')", "the only functions"),
        ("max(one)", "takes 2 to 16"),
        ("one & zero", "write `and`"),
        ("gone is None", "known"),
        ("gone == None", "known"),
        ("loss_rate > 5%", "0.05"),
        ("one = 1", "use =="),
        ("1e999", "finite"),
        ("", "empty"),
        ("-" * 50 + "one", "nests"),
        ("(" * 900 + "one" + ")" * 900, "nest"),
        ("one + " * 500 + "one", "at most 2,000"),
    ],
)
def test_invalid_expression_is_rejected_on_load(text, reason):
    with pytest.raises(InputError, match=r"^mine\.toml: when") as error:
        parse_expression(text)
    assert reason in str(error.value)


def test_expression_has_no_reference_cycle():
    reference = weakref.ref(parse_expression("one + 1 > zero"))
    assert reference() is None


def test_condition_matches_only_if_its_value_is_true():
    operands = ["one", "zero", "gone", "name", "empty", "0", "1.0", "false", "'RENO'", "('Reno', 1)", "[]", "one - 1"]
    operators = ["==", "!=", "<", ">=", "in", "not in", "and", "or", "and not"]
    for left, operator, right in product(operands, operators, operands):
        condition = parse_expression(f"{left} {operator} {right}")
        assert condition.is_true(VALUES) == bool(condition.compute_value(VALUES)), condition.text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("{loss_rate} {goodput_bps} {rtt_ms} {dst_port} {later_limit}", "1.2% 4.52 Mbit/s 40.1 ms 5201 packet loss"),
        ("{goodput_bps / 8:size} {rtt_ms / 10:time} {loss_rate:.1%} {rtt_ms:d}", "566 kB 4.01 s 1.2% 40"),
        ("{one:loss|losses}, {zero:loss|losses}", "1 loss, 0 losses"),
        ("{gone} {gone:rate} {name:rate} {{x}} {brace}", "unknown unknown reno {x} {one}"),
    ],
)
def test_template_rendering(text, shown):
    assert Template(text, VALUES, "here").render_text(VALUES) == shown


@pytest.mark.parametrize("text", ["{one:>999999999}", "{one:rat}", "{one!r}", "{name.upper}", "{", "{}", "x" * 5000])
def test_invalid_template_is_rejected_on_load(text):
    with pytest.raises(InputError, match=r"^here"):
        Template(text, VALUES, "here")


def test_conditional_template_omits_unknown_and_false_sentences():
    sentences = ["A {gone}.", "{else if zero} B.", "{else} C.", "{else} D.", "{if one} E.", "{else} F.", "{if gone} G."]
    assert ConditionalTemplate(sentences, VALUES, "here").render_text(VALUES) == "C. E."


def test_rounding_to_1000_selects_the_next_unit():
    assert [units.format_rate(999_600), units.format_size(999_499), units.format_duration(0.9996)] == [
        "1 Mbit/s",
        "999 kB",
        "1 s",
    ]
