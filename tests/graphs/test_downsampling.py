import numpy as np
import pytest

from tcpforensics.graphs.downsampling import PlotView, downsample_rows

ROW_COUNT = 200_000


def make_random_table(seed):
    rng = np.random.default_rng(seed)
    return {"time": np.sort(rng.uniform(0, 10, ROW_COUNT)), "value": rng.normal(size=ROW_COUNT)}


def get_values(rows):
    return rows["value"]


@pytest.mark.parametrize("seed", range(3))
def test_every_bucket_keeps_its_min_and_max(seed):
    table = make_random_table(seed)
    rows, total = downsample_rows(table, get_values, PlotView(0, 10, bucket_count=50, sample_count=100))
    assert total == ROW_COUNT
    assert len(rows) < 400
    buckets = (table["time"] * 5).astype(int)
    for bucket in range(50):
        values, sampled = table["value"][buckets == bucket], table["value"][rows][buckets[rows] == bucket]
        assert (sampled.min(), sampled.max()) == (values.min(), values.max())


def test_a_narrow_view_keeps_every_row_and_one_on_each_side():
    table = make_random_table(0)
    rows, _ = downsample_rows(table, get_values, PlotView(table["time"][1000], table["time"][1500]))
    assert rows.tolist() == list(range(999, 1502))


def test_rows_near_focus_time_are_not_downsampled():
    table = make_random_table(0)
    rows, _ = downsample_rows(
        table, get_values, PlotView(0, 10, bucket_count=10, sample_count=400, focus_times=[table["time"][65_536]])
    )
    assert set(range(65_336, 65_736)) <= set(rows.tolist())


def test_single_value_among_nans_is_kept():
    table = make_random_table(0) | {"value": np.full(ROW_COUNT, np.nan)}
    table["value"][123_457] = 1
    rows, total = downsample_rows(table, get_values, PlotView(0, 10))
    assert (rows.tolist(), total) == ([123_457], 1)
