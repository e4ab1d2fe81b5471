"""Data as people hold it."""

import collections

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kmjax as km

COLUMNS = {"b": [1, 200, 3], "a": [0.5, 0.25, 2.0], "c": [True, False, True]}
CLEAN = np.array(list(COLUMNS.values()), float).T
KERNEL = km.RBF([100.0, 1.0, 2.0]) + km.Linear() + km.FeatureMap(jnp.square)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.tolist(),
        CLEAN.astype(object),
        list(jnp.asarray(CLEAN)),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pl.DataFrame(COLUMNS),
    ],
)
def test_containers_agree(data):
    assert_allclose(km.gram(KERNEL, data), km.gram(KERNEL, CLEAN))


def test_integers_do_not_wrap_and_booleans_count(precision):
    pixels = np.array([[200]], np.uint8)
    assert km.gram(km.Linear(), pixels) == 40_000
    assert km.gram(km.FeatureMap(lambda x: x * x), pixels) == 200.0**4
    assert km.gram(km.Linear(), np.ones((1, 5), bool)) == 5
    assert km.FeatureMap(lambda x: jnp.array([2.0, 3.0])[x])(True, 0) == 6


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_are_matched_by_name(library):
    frame = library.DataFrame(COLUMNS)
    assert_allclose(km.gram(KERNEL, frame, frame[["a", "c", "b"]]), km.gram(KERNEL, CLEAN))
    with pytest.raises(ValueError, match="no column 'c'"):
        km.gram(KERNEL, frame, frame[["a", "b"]])
    fisher = km.Fisher(jnp.dot, np.ones(3), km.Empirical(frame))
    assert_allclose(km.gram(fisher, frame[["a", "c", "b"]]), 3 * np.eye(3), atol=1e-9)


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    "column",
    [["x", "y"], ["1", "2"], [1.0, None], np.array(["2020-01-01", "2021-01-01"], "M8[ms]")],
)
def test_bad_columns_are_named(library, column):
    frame = library.DataFrame({"fine": [1, 2], "culprit": column})
    for data in frame, frame["culprit"]:
        with pytest.raises(ValueError, match="culprit"):
            km.gram(km.RBF(), data)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
@pytest.mark.parametrize("span", [600, 10**8])
def test_unix_times_without_x64(float32, dtype, span):
    offsets = np.array([0, 7, 61, span, span + 45])
    times = (1_700_000_003 + offsets).astype(dtype)
    expected = np.exp(-0.5 * ((offsets[:, None] - offsets) / 60.0) ** 2)
    assert_allclose(km.gram(km.RBF(60), times), expected, atol=1e-6)
    assert_allclose(km.RBF(60)(times[0], times[1]), expected[0, 1], atol=1e-6)
    assert_allclose(km.gram(km.warp(km.RBF(), lambda t: t / 60), times), expected, atol=1e-6)


def test_ordinary_float64_passes_in_silence(float32):
    rng = np.random.default_rng(0)
    X = np.c_[rng.lognormal(18, 1, 20), rng.uniform(1958, 2001, 20), np.full(20, 100.1)]
    assert_allclose(km.features(km.FeatureMap(jnp.log), X), np.log(X), rtol=1e-6)


def test_shapes_and_nan():
    for k in km.RBF(), km.Linear(), km.Fisher(jnp.multiply, 1.0, km.Identity()):
        assert km.gram(k, np.zeros(0)).shape == (0, 0)
        assert km.gram(k, [1.0], np.ones(5)).shape == (1, 5)
        assert_array_equal(np.isnan(km.gram(k, [1.0, np.nan])), [[0, 1], [1, 1]])


def test_pad():
    values, mask = km.pad([[1, 2], [], [3]], length=3)
    assert_array_equal(values, [[1, 2, 0], [0, 0, 0], [3, 0, 0]])
    assert_array_equal(mask, values > 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.gram(km.RBF(), [[1, 2], [3]]), "km.pad"),
        (lambda: km.gram(km.RBF(), pd.Series([[1, 2], [3]])), "km.pad"),
        (lambda: km.gram(km.RBF(), (np.ones(2), np.ones(3))), "different numbers of points"),
        (lambda: km.gram(km.RBF(), np.ones((2, 1)), np.ones((2, 3))), "differ in shape"),
        (lambda: km.gram(km.RBF(), 1.0), "single number"),
        (lambda: km.gram(km.RBF(), ["a"]), "real numbers"),
        (lambda: km.gram(km.RBF(), [1j]), "real numbers"),
        (lambda: km.gram(km.RBF(), km.pad([[1], [1, 2]])), "not padded"),
        (lambda: km.pad([[1, 2]], length=1), "more than length"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_records_with_their_fields_in_another_order_are_refused():
    first, second = (collections.namedtuple("Row", names)(0.0, 1.0) for names in ("a b", "b a"))
    with pytest.raises(ValueError, match="other fields"):
        km.RBF()(first, second)
