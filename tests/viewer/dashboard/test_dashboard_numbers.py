import numpy as np
import pytest
from dashboards import write_run
from hypothesis import given, settings
from hypothesis import strategies as st

import layerglass
from layerglass.viewer.dashboard import axes
from layerglass.viewer.dashboard.downsampling import downsample
from layerglass.viewer.dashboard.histograms import HistogramRanges
from layerglass.viewer.dashboard.importance import importance
from layerglass.viewer.dashboard.tensors import tensor_window


@given(st.lists(st.tuples(st.integers(0, 5), st.floats()), min_size=1, max_size=200), st.integers(1, 12))
@settings(deadline=None)
def test_thinning_keeps_each_columns_extremes_and_a_point_that_is_not_finite(points, columns):
    xs, values = np.cumsum([gap for gap, _ in points]).astype(float), np.array([value for _, value in points])
    kept = downsample(xs, values, columns).kept
    assert len(kept) <= 3 * columns + 2
    assert (kept[0], kept[-1]) == (0, len(xs) - 1)
    places = np.linspace(xs[0], xs[-1], columns, endpoint=False).searchsorted(xs, side="right")
    for place in set(places):
        whole, part = values[places == place], values[kept][places[kept] == place]
        assert np.isfinite(whole).all() == np.isfinite(part).all()
        if np.isfinite(whole).any():
            whole, part = whole[np.isfinite(whole)], part[np.isfinite(part)]
            assert (part.min(), part.max()) == (whole.min(), whole.max())


def test_a_range_has_all_its_points_once_they_fit_and_one_beyond_each_end():
    xs = np.arange(10_000.0)
    assert downsample(xs, xs, 50, 100, 150).kept.tolist() == list(range(99, 152))
    assert downsample(xs, xs, 50, 2e4, 3e4).kept.tolist() == [9999]


@pytest.mark.parametrize("limits", [(None, None), (100.5, 7000.5), (-1e300, 1e300), (10.2, 20.7)])
def test_whole_steps_are_thinned_as_floats_are(limits):
    steps, values = np.arange(10_000), np.random.default_rng(0).random(10_000)
    assert (
        downsample(steps, values, 37, *limits).kept.tolist()
        == downsample(steps * 1.0, values, 37, *limits).kept.tolist()
    )
    assert values.argmax() in downsample(steps + (2**63 - 10_001), values, 37).kept


def test_the_trend_is_the_mean_and_not_that_of_the_extremes():
    values = np.ones(10_000)
    values[::100] = 101
    assert downsample(np.arange(10_000.0), values, 10).means == pytest.approx(2, abs=0.11)


def test_steps_are_placed_within_their_epoch_and_beyond_the_last_one(tmp_path):
    with layerglass.Run(tmp_path / "a") as run:
        for step in range(1, 26):
            run.log({"loss": 1.0} | ({"epoch": step // 10} if step % 10 == 0 else {}), step)
    steps = np.arange(1, 26)
    assert axes.axis_map(layerglass.read_run(tmp_path / "a"), "epoch")(steps, None) == pytest.approx(steps / 10)
    assert axes.axis_map(layerglass.read_run(write_run(tmp_path / "b", loss=[1])), "epoch") is None


def test_a_histogram_keeps_its_count_and_its_quantiles(tmp_path):
    with layerglass.Run(tmp_path) as run:
        run.log_histogram("w", np.append(np.linspace(0, 10, 10_000), np.nan), 1, bins=100)
        run.log_histogram("w", np.full(4, 3.0), 2)
        run.log_histogram("w", np.full(4, np.inf), 3)
    spread, constant, spoilt = HistogramRanges().selection(layerglass.read_run(tmp_path), "w", 160)["steps"]
    assert (sum(spread["counts"]), spread["nonfinite"]) == (pytest.approx(10_000, abs=1), 1)
    assert spread["quantiles"] == pytest.approx([0.5, 2.5, 5, 7.5, 9.5], abs=0.01)
    assert (constant["counts"], spoilt["counts"], spoilt["nonfinite"]) == ([4], [], 4)


@pytest.mark.parametrize(
    ("shape", "start", "corner", "size"),
    [((), [], 0, (1, 1)), ((5,), [2], 2, (1, 3)), ((2, 60, 3), [1, 2, 9], 188, (48, 1)), ((2, 3), [1], 0, (2, 3))],
)
def test_a_tensors_window_begins_at_the_index_given(shape, start, corner, size):
    cells = tensor_window(np.arange(np.prod(shape)).reshape(shape), start)["cells"]
    assert (cells[0][0], np.shape(cells)) == (corner, size)


def random_sweep(seed, runs):
    random = np.random.default_rng(seed)
    chosen = {name: random.random(runs) for name in ("lr", "dropout", "decay", "momentum")}
    return random, chosen | {"optimizer": random.choice(["sgd", "adam", "lion"], runs)}


def weighed(chosen, scores):
    return {found["key"]: found for found in importance({k: v.tolist() for k, v in chosen.items()}, scores.tolist())}


def test_a_setting_with_a_best_value_in_the_middle_is_found_and_so_is_a_weaker_one():
    random, chosen = random_sweep(0, 40)
    scores = 12 * (chosen["lr"] - 0.5) ** 2 + 0.5 * (chosen["optimizer"] == "sgd") + 0.05 * random.normal(size=40)
    found = weighed(chosen | {"warmup": 2 * chosen["lr"]}, scores)
    assert [key for key in found if found[key]["evidence"] == "likely"] == ["lr", "optimizer"]
    assert found["lr"]["confounded"] == ["warmup"]


@pytest.mark.parametrize("runs", [8, 30])
def test_noise_is_seldom_called_likely(runs):
    alarms = 0
    for seed in range(100):
        random, chosen = random_sweep(seed, runs)
        alarms += any(found["evidence"] == "likely" for found in weighed(chosen, random.random(runs)).values())
    assert alarms <= 10
