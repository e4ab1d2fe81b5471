import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kmjax as km

X = np.random.default_rng(0).normal(size=(12, 2))
normal = lambda theta, x: -jnp.sum((x - theta) ** 2) / 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernel"


def test_any_tree_keeps_its_digits_and_its_types(path, float32):
    def build(a):
        k = km.random_features(km.Matern(km.Bounded(a, 0, 9), 2.5), jax.random.key(int(a)), 4)
        rest = [int(a), a, np.full(2, a), jnp.full(2, a, jnp.bfloat16), jnp.arange(2) * int(a)]
        return {"a/b": k, "a": {"b": (rest, "text", None)}}

    km.save(path, build(1.1))
    assert os.listdir(path.parent) == ["kernel"]
    assert eqx.tree_equal(km.load(path, build(2.2)), build(1.1), typematch=True)
    with jax.enable_x64(True):
        assert km.load(path, build(2.2))["a/b"].kernel.lengthscale.value == 1.1
    km.save(path, km.load(path, build(2.2)))
    assert np.load(path)["tree/a%2Fb/kernel/lengthscale"] == 1.1


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fail(file, **_):
        file.write(b"half")
        raise OSError("The disk is full.")

    km.save(path, km.RBF(2.0))
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="full"):
        km.save(path, km.RBF(3.0))
    assert os.listdir(path.parent) == ["kernel"]
    assert km.load(path, km.RBF()).lengthscale == 2


def test_a_damaged_file_is_an_error_or_still_right(path):
    km.save(path, km.RBF(2.0))
    data, like = path.read_bytes(), km.RBF()
    for i in range(0, len(data), 5):
        path.write_bytes(data[:i])
        with pytest.raises(ValueError, match="cut short or damaged"):
            km.load(path, like)
        path.write_bytes(data[:i] + bytes([data[i] ^ 0xFF]) + data[i + 1 :])
        try:
            assert km.load(path, like).lengthscale == 2
        except ValueError as error:
            assert "cut short or damaged" in str(error)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kmjax_format": 2}, "A newer kmjax wrote it"),
        ({"tree/lengthscale": np.array([print], object)}, "km.save did not write it"),
    ],
)
def test_newer_and_pickled_files_are_refused(path, change, message):
    km.save(path, km.RBF())
    entries = dict(np.load(path)) | change
    with path.open("wb") as file:
        np.savez(file, **entries)
    with pytest.raises(ValueError, match=message):
        km.load(path, km.RBF())


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        (km.RBF(), km.Matern(), "type RBF in the file, but Matern"),
        (km.Matern(nu=2.5), km.Matern(), "nu 2.5 in the file, but 1.5"),
        (km.RBF([1, 2]), km.RBF(), r"lengthscale has shape \(2,\)"),
        (km.RBF() ** 2, km.RBF() ** 3, "exponent 2"),
        (km.RBF(), km.freeze(km.RBF()), "Frozen in like"),
        ({"a": 1.0, "b": 1.0}, {"a": 1.0}, "the file has tree/b"),
        ({"a": 1.0}, {"a": 1.0, "b": 1.0}, "like has tree/b"),
    ],
)
def test_like_must_match(path, saved, like, message):
    km.save(path, saved)
    with pytest.raises(ValueError, match=f"does not match like.*{message}"):
        km.load(path, like)


def test_traced_values_are_refused(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda k: km.save(path, k))(km.RBF())


@pytest.mark.slow
def test_a_posterior_on_sequences_with_a_frozen_fisher_kernel_inside(path, float32):
    sequences = km.pad([[0, 1, 1], [1, 0], [1, 1, 1, 0], [0]])
    log_density = lambda theta, x: jnp.sum(x.mask * (theta * x.values - jnp.exp(theta)))
    fisher = km.Fisher(log_density, 0.1, km.Empirical(sequences))
    frozen = km.freeze(fisher)
    posterior = km.regress(2.0 * km.warp(km.RBF(), frozen), sequences, X[:4], 0.1)
    km.save(path, {"posterior": posterior, "fisher": frozen})
    plain = {"posterior": 1.0 * km.warp(km.RBF(3.0), fisher), "fisher": fisher}
    for like in plain, {"posterior": posterior, "fisher": frozen}:
        loaded = km.load(path, like)
        assert_array_equal(loaded["posterior"].mean(sequences), posterior.mean(sequences))
        assert repr(km.diagnose(loaded["fisher"])) == repr(km.diagnose(frozen))
    km.save(path, loaded)
    assert_array_equal(km.load(path, plain)["posterior"].mean(sequences), posterior.mean(sequences))


@pytest.mark.slow
def test_a_posterior_notices_another_function(path, float32):
    points = {"row": pd.DataFrame({"t": 1.7e9 + X[:, 0], "name": "text"}), "x": (X, X[:, 0] > 0)}

    def build(power):
        by_time = km.select(km.select(km.tie(km.RBF, 1.0), "t"), "row")
        return by_time * km.select(km.warp(km.RBF(), lambda x: x[0] ** power * x[1]), "x")

    posterior = km.regress(build(1), points, X[:, 1], 0.1)
    km.save(path, posterior)
    assert_allclose(km.load(path, build(1)).mean(points), posterior.mean(points), atol=1e-6)
    with pytest.raises(ValueError, match="one of its functions has changed"):
        km.load(path, build(2))


@pytest.mark.slow
def test_a_frozen_prior(path, float32):
    support = km.Continuous()
    build = lambda a: km.tie(
        lambda a: a * km.LogLikelihood(normal, km.Density(lambda t: -(t**2) / 2, support)), a
    )
    km.save(path, frozen := km.freeze(build(2.0)))
    assert_array_equal(km.gram(km.load(path, build(1.0)), X), km.gram(frozen, X))


def test_a_change_point_keeps_the_digits_of_its_location(path, float32):
    t = 1.7e9 + np.arange(8.0)
    k = km.change_point(km.Constant(1.0), km.Constant(4.0), 1.7e9 + 3.3, 0.5)
    km.save(path, jax.jit(lambda k: k)(k))
    loaded = km.load(path, km.change_point(km.Constant(2.0), km.Constant(2.0), 0.0))
    gate = 1 / (1 + np.exp(-(t - 1.7e9 - 3.3) / 0.5))
    assert_allclose(km.diag(loaded, t), (1 - gate) ** 2 + 4 * gate**2, 1e-4)


def test_a_posterior_on_padded_frames_still_matches_columns(path):
    frames = [pd.DataFrame(X[i : 2 * i + 1], columns=["a", "b"]) for i in range(5)]
    k = km.warp(km.RBF(), lambda s: s.mask @ s.values)
    fitted = km.regress(k, km.pad(frames), np.arange(5.0), 0.1)
    km.save(path, fitted)
    swapped = km.pad([frame[["b", "a"]] for frame in frames])
    assert_allclose(km.load(path, k).mean(swapped), fitted.mean(km.pad(frames)), 1e-5)


@pytest.mark.slow
def test_a_censored_kernel_opens_frozen(path):
    def log_density(theta, x):
        return x[1] * theta - jnp.exp(theta) * x[0]

    support = km.Finite(([2.0], [0])) + (km.Continuous(0, 2.0), km.Finite([1]))  # noqa: RUF005
    build = lambda theta: km.Fisher(log_density, theta, support)
    km.save(path, km.freeze(build(0.3)))
    points = np.array([0.5, 2.0]), np.array([1, 0])
    assert_allclose(km.gram(km.load(path, build(0.0)), points), km.gram(build(0.3), points), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("conditional", [True, False])
def test_reference_points_keep_their_meaning_when_opened_in_float64(
    path, monkeypatch, in_memory, conditional
):
    monkeypatch.setattr("kmjax.fisher.routes.choice.fits_in_memory", lambda *_: in_memory)
    lift = np.random.default_rng(1).normal(size=(1100, 2)) / 30
    covariates, y = np.float32(np.minimum(X, 0.7)), np.float32([0.7, 0] * 6)

    def log_density(w, point):
        x, y = point
        eta = w @ lift @ (x >= 0.7) * (1 if x.dtype == jnp.float32 else 2)
        return jax.nn.log_sigmoid(jnp.where(y == 0.7, eta, -eta))

    def build():
        given_x = km.Conditional(covariates, km.Finite([0, 0.7]))
        source = given_x if conditional else km.Empirical((covariates, y))
        return km.Fisher(log_density, np.zeros(1100), source, damping=0.01)

    with jax.enable_x64(False):
        km.save(path, km.freeze(build()))
    S = ((y > 0) - 0.5)[:, None] * (X >= 0.7) @ lift.T
    expected = S @ np.linalg.solve(S.T @ S / 12 + 0.01 * np.eye(1100), S.T)
    assert_allclose(km.gram(km.load(path, build()), (covariates, y)), expected, atol=1e-4)


def test_the_draft_of_a_private_file_is_private(path, monkeypatch):
    km.save(path, km.RBF())
    path.chmod(0o600)
    modes, write = [], np.savez

    def watched(file, **entries):
        modes.append(os.fstat(file.fileno()).st_mode & 0o777)
        write(file, **entries)

    monkeypatch.setattr(np, "savez", watched)
    km.save(path, km.RBF())
    assert modes == [path.stat().st_mode & 0o777] == [0o600]
