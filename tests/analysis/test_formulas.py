"""Checks the formulas against the course's worked examples."""

import pytest
from pytest import approx

from tcpforensics.analysis.flow import formulas


def test_window_bound():
    assert formulas.compute_window_limited_bps(65_535, 0.08) == approx(6.55e6, rel=1e-3)


@pytest.mark.parametrize(("rtt", "loss", "rate"), [(0.04, 0.001, 11.2e6), (0.04, 0.01, 3.55e6), (0.1, 2e-10, 1e10)])
def test_mathis(rtt, loss, rate):
    assert formulas.compute_mathis_bps(1448, rtt, loss) == approx(rate, rel=0.005)


def test_padhye_equals_mathis_only_at_low_loss_rates():
    assert formulas.compute_padhye_bps(1448, 0.04, 1e-5, 0.24) == approx(
        formulas.compute_mathis_bps(1448, 0.04, 1e-5), rel=0.001
    )
    assert formulas.compute_padhye_bps(1448, 0.04, 0.1, 0.24) < formulas.compute_mathis_bps(1448, 0.04, 0.1) / 2


def test_cubic():
    assert [formulas.compute_cubic_cwnd(100, 70, time) for time in (0, 2, 4.217)] == approx([70, 95.6, 100], abs=0.05)


@pytest.mark.parametrize(("count", "total", "bounds"), [(0, 10, (0, 0.2775)), (5, 10, (0.2366, 0.7634))])
def test_wilson_interval(count, total, bounds):
    assert formulas.compute_wilson_interval(count, total) == approx(bounds, abs=1e-4)


@pytest.mark.parametrize(("rates", "index"), [([5, 5], 1), ([9, 0, 0], 1 / 3), ([1, 3], 0.8)])
def test_jain_index(rates, index):
    assert formulas.compute_jain_index(rates) == approx(index)
