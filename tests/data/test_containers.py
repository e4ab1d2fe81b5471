"""Frames, labels and other containers: each is read right, or refused with its remedy."""

import decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.stats
from jax.experimental import sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.model_selection import train_test_split

import kmjax as km
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide
from kmjax.data.batches import as_batch
from kmjax.data.fields import Table
from kmjax.data.points import as_points

X = np.array([[0.0, 3.0], [1.0, 0.0], [2.0, 7.0]])
FRAME = pd.DataFrame(X, columns=["a", "b"])
Y = pd.Series([0.5, -1.0, 2.0])
KERNEL = km.RBF([1.0, 5.0])
GRAM = np.exp(-cdist(X / [1, 5], X / [1, 5], "sqeuclidean") / 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pa.table(FRAME),
        lambda: pl.from_pandas(FRAME).cast({"a": pl.Int128, "b": pl.Decimal(5, 1)}),
        lambda: FRAME.astype({"a": "category", "b": "int64[pyarrow]"}),
        lambda: FRAME.astype(pd.SparseDtype(float, 0.0)),
        lambda: FRAME.map(decimal.Decimal),
        lambda: FRAME.set_axis(pd.MultiIndex.from_tuples([("x", 1), ("x", 2)]), axis=1),
        lambda: pl.DataFrame({"both": X}),
        lambda: X.astype(">f8"),
        lambda: X.astype(">i2"),
        lambda: pd.DataFrame(X.astype(">f4")),
        lambda: X.astype(np.longdouble),
        lambda: scipy.sparse.csr_matrix(X),
        lambda: scipy.sparse.dok_array(X),
        lambda: sparse.BCOO.fromdense(X),
        lambda: [FRAME.iloc[0], FRAME.iloc[1][["b", "a"]], X[2]],
    ],
)
def test_containers_are_read_as_their_numbers(precision, build):
    assert_allclose(km.gram(KERNEL, build()), GRAM, atol=precision(1e-6, 1e-14))


def test_a_sparse_array_under_jit(float32):
    assert_allclose(jax.jit(km.gram)(KERNEL, sparse.BCOO.fromdense(X)), GRAM, atol=1e-6)


def test_empty_frames_and_unused_columns(float32):
    for empty in FRAME[:0], pd.DataFrame(columns=["a", "b"]), pl.DataFrame(schema=["a", "b"]):
        assert km.gram(KERNEL, empty, FRAME).shape == (0, 3)
    frame = pl.from_pandas(FRAME).with_columns(
        huge=pl.lit(2**100, pl.Int128), gap=pl.duration(days=1), record=pl.struct(pl.lit("x"))
    )
    assert_allclose(km.gram(km.select(KERNEL, ["a", "b"]), frame), GRAM, atol=1e-6)


def test_masked_entries_are_missing():
    masked = np.ma.masked_equal(X, 7)
    for data in masked, list(masked):
        assert_array_equal(np.isnan(km.gram(KERNEL, data)[0]), [False, False, True])
    assert np.isnan(km.pad([masked]).values[0, 2, 1])


def test_rows_of_frames_are_matched_by_name(float32):
    texts = FRAME.assign(note="text")
    assert_allclose(KERNEL(FRAME.iloc[0], FRAME[["b", "a"]].iloc[2]), GRAM[0, 2], rtol=1e-6)
    named = km.select(KERNEL, ["a", "b"])
    assert_allclose(named(texts.iloc[0], texts.iloc[2, ::-1]), GRAM[0, 2], rtol=1e-6)
    rows = pl.from_pandas(FRAME)
    assert_allclose(KERNEL(rows[0], rows[2][["b", "a"]]), GRAM[0, 2], rtol=1e-6)


def test_padded_frames_are_matched_by_name(float32):
    swapped = FRAME[["b", "a"]]
    assert_array_equal(km.pad([FRAME, swapped]).values, [X, X])
    k = km.FeatureMap(lambda bag: (bag.values * bag.mask[:, None]).sum(axis=0))
    sums = np.cumsum(X, axis=0)
    found = km.gram(k, km.pad([FRAME, FRAME[:1]]), km.pad([swapped[:2]]))
    assert_allclose(found, sums[[2, 0]] @ sums[[1]].T)


def test_mixed_columns_reach_float64_work_with_all_their_digits(precision):
    columns = {"n": np.int32([2**30 + 1]), "h": np.float32([0.1]), "m": np.uint32([2**32 - 1])}
    for frame in pd.DataFrame(columns), pd.DataFrame({"x": [0.1], **columns, "t": [2**40 + 1]}):
        for data in frame, frame[["n", "m"]]:
            found = float64_operation(lambda X: Wide(as_points(X)))(as_batch(data)).value
            assert_array_equal(np.asarray(found), data.to_numpy(float))


def test_a_wide_frame_is_a_few_arrays(float32):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 9, (4, 300))
    frame = pd.DataFrame(data).astype(dict.fromkeys(range(0, 300, 3), float))
    assert len(jax.tree.leaves(as_batch(frame))) == 2
    shuffled = frame[rng.permutation(300)]
    assert_array_equal(km.gram(km.Linear(), frame, shuffled), data @ data.T)


def test_a_table_is_rebuilt_from_its_columns():
    for table in as_batch(FRAME.astype({"a": int})), as_batch(km.pad([FRAME, FRAME])).values:
        rebuilt = Table.of_columns(table.columns, table.names, table.is_nested)
        assert_array_equal(as_points(rebuilt.pick(["b", "a"])), as_points(table)[..., ::-1])


def test_equal_indexes_pair_rows(float32):
    order = [2, 0, 1]
    expected = scipy.stats.multivariate_normal.logpdf(Y, cov=GRAM + np.diag(Y**2))
    found = km.log_marginal_likelihood(KERNEL, FRAME.loc[order], Y[order], Y[order] ** 2)
    assert_allclose(found, expected, rtol=1e-6)
    assert km.RBF(pd.Series([1.0, 5.0])).lengthscale.shape == (2,)


LABELLED = pd.Series({"b": 5.0, "a": 1.0})
REFUSED = {
    r"indexes of X\[0\] and X\[1\] differ: row 0": lambda: km.gram(KERNEL, (FRAME, Y[::-1])),
    "indexes of X and y": lambda: km.log_marginal_likelihood(KERNEL, FRAME, Y[::-1], 0.1),
    "indexes of X and noise": lambda: km.leave_one_out(KERNEL, FRAME, Y, Y[::-1] ** 2),
    "indexes of y and noise": lambda: km.leave_one_out(KERNEL, X, Y, Y[::-1] ** 2),
    r"indexes of X and y differ": lambda: km.regress(KERNEL, FRAME, Y[::-1], 0.1),
    "indexes of points and V": lambda: km.matvec(KERNEL, FRAME, Y[::-1]),
    "indexes of X and b": lambda: km.solve(KERNEL, FRAME, Y[::-1], 0.1),
    "indexes of X and Y": lambda: km.hsic(KERNEL, km.RBF(), FRAME, Y[::-1]),
    "indexes of thetas and weights": lambda: km.Nodes(FRAME, Y[::-1] ** 2),
    "y.to_numpy": lambda: km.alignment(KERNEL, FRAME[::-1], Y),
    "goes by position": lambda: km.RBF(LABELLED),
    r"values\[frame.columns\]": lambda: km.RBF(km.Positive(LABELLED)),
    "labels of this one": lambda: km.RBF(km.Fixed(LABELLED)),
    "would be ignored": lambda: km.Linear(FRAME.cov()),
    "cannot be matched": lambda: km.pad([FRAME, FRAME.rename(columns={"b": "c"})]),
    "no column 'b'": lambda: KERNEL(FRAME.iloc[0], FRAME.iloc[1].rename({"b": "c"})),
    "collect": lambda: km.gram(KERNEL, pl.from_pandas(FRAME).lazy()),
    "to_pandas": lambda: km.gram(KERNEL, pa.record_batch(FRAME)),
    "timedelta64": lambda: km.gram(km.RBF(), np.array([1, 2], "m8[s]")),
    "unit of time": lambda: km.gram(km.RBF(), pd.Series(pd.to_timedelta([1, 2], "D"))),
    r"list\(": lambda: km.gram(KERNEL, (row for row in X)),
    "To use names": lambda: km.gram(km.warp(km.RBF(), lambda x: x["a"]), FRAME),
    "made dense": lambda: km.diag(KERNEL, scipy.sparse.coo_array((10**7, 10**7))),
    "unique column names": lambda: km.gram(KERNEL, FRAME[["a", "a"]]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_remedy(float32, message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_a_mask_or_labels_on_parameters_are_not_ignored():
    theta = np.ma.array([1.0, 2.0], mask=[False, True])
    with pytest.raises(ValueError, match="theta is not valid"):
        km.score(lambda theta, x: theta @ x, theta, np.ones((1, 2)))
    with pytest.raises(ValueError, match="goes by position"):
        km.tie(km.RBF, pd.Series({"b": 5.0, "a": 1.0}))


def test_a_known_information_with_labels_is_refused():
    # The keys of theta are sorted, so by position this matrix would give the rate's entry to "a".
    names, matrix = ["rate", "a"], np.diag([4.0, 1.0])
    log_density = lambda theta, x: theta["a"] * x + theta["rate"] * x**2
    for labelled in pd.DataFrame(matrix, names, names), pd.Series([4.0, 1.0], names):
        with pytest.raises(ValueError, match="labels would be ignored"):
            km.Known(labelled)
        returned = km.Known(lambda theta, labelled=labelled: labelled)
        with pytest.raises(ValueError, match="labels would be ignored"):
            km.diag(km.Fisher(log_density, {"rate": 1.0, "a": 1.0}, returned), [1.0])
    k = km.Fisher(log_density, {"rate": 1.0, "a": 1.0}, km.Known(pd.DataFrame(matrix)))
    assert k(2.0, 2.0) == pytest.approx(4 / 4 + 16 / 1)


WITH_NULL = pa.array([7, None, 9])


@pytest.mark.parametrize(
    "column",
    [
        pa.table({"a": WITH_NULL.dictionary_encode()}),
        pa.chunked_array([WITH_NULL.dictionary_encode()]),
        pl.Series([7, None, 9], dtype=pl.Int128),
        pd.array([7, None, 9], "Int64"),
        pd.array([True, None, False], "boolean"),
        pd.Categorical([7, None, 9]),
    ],
)
def test_a_null_is_a_missing_value(column):
    with pytest.raises(ValueError, match="missing value in row 1"):
        km.gram(km.RBF(), column)


@pytest.mark.parametrize(
    "points",
    [
        pd.DataFrame({"a": [1, 2.5, "n/a", 4]}),
        pd.DataFrame({"a": ["1", None, "n/a", "4"]}),
        pl.Series(["1", "2.5", "n/a", "4"]),
        [[1, 2], [3, 4], [5, "n/a"]],
    ],
)
def test_a_stray_word_is_named_with_its_row(points):
    with pytest.raises((TypeError, ValueError), match="row 2 holds 'n/a'"):
        km.gram(km.RBF(), points)


def test_padded_sequences_are_a_batch():
    frames = [pd.DataFrame({"a": np.arange(n), "b": 1.0}) for n in range(1, 6)]
    X, lengths = km.pad(frames), np.arange(1, 6)
    assert len(X) == 5
    for index in slice(3), [4, 0], np.array([1, 1]), lengths > 3:
        assert_array_equal(X[index].mask.sum(axis=1), lengths[index])
    train, test, y_train, y_test = train_test_split(X, lengths, random_state=0)
    swapped = km.pad([frame[["b", "a"]] for frame in frames])

    def total_of_b(sequence):
        values, mask = sequence
        return mask @ values[:, 1]

    k = km.FeatureMap(total_of_b)
    assert_allclose(km.gram(k, train, test), np.outer(y_train, y_test))
    assert_allclose(km.gram(k, X[:2], swapped[3:]), np.outer([1, 2], [4, 5]))
    assert k(X[1], X[2]) == 6
    with pytest.raises(TypeError, match=r"X\[indices\]"):
        km.gram(k, [X[0], X[1]])
