import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import kmjax as km

rng = np.random.default_rng(1)
X, NEW = rng.normal(size=(30, 2)), rng.normal(size=(2100, 2))
y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=30)
NOISES = rng.uniform(0.05, 0.2, 30)
ROUTES = {
    "dense": (lambda a: km.RBF(jnp.array([1.0, 2.0]) * a), lambda a: kernels.RBF([a, 2 * a])),
    "features": (lambda a: km.Linear() + a**2, kernels.DotProduct),
}


def reference(route, a, y=y):
    return GaussianProcessRegressor(ROUTES[route][1](a), alpha=NOISES, optimizer=None).fit(X, y)


@pytest.mark.parametrize("route", ROUTES)
def test_equals_scikit_learn(route, precision):
    Y = np.c_[y, X[:, 1]]
    posterior = pickle.loads(pickle.dumps(km.regress(ROUTES[route][0](0.8), X, Y, NOISES)))
    mean, deviation = reference(route, 0.8, Y).predict(NEW, return_std=True)
    tolerance = precision(1e-5, 1e-11)
    assert_allclose(posterior.mean(NEW), mean, atol=tolerance)
    assert_allclose(posterior.variance(NEW), deviation[:, 0] ** 2, atol=tolerance)


@pytest.mark.parametrize(
    ("route", "method"),
    [
        ("dense", "direct"),
        pytest.param("features", "direct", marks=pytest.mark.slow),
        pytest.param("dense", "iterative", marks=pytest.mark.slow),
    ],
)
def test_the_joint_posterior_equals_scikit_learn_where_it_is_singular(route, method, float32):
    new, Y = NEW[np.r_[:70, 0]], np.c_[y, X[:, 1]]
    posterior = km.regress(ROUTES[route][0](0.8), X, Y, NOISES, method=method)
    mean, covariance = reference(route, 0.8, Y).predict(new, return_cov=True)
    found = posterior.covariance(new)
    assert_allclose(found, covariance[..., 0], atol=2e-5)
    assert_array_equal(found, found.T)
    draws = posterior.sample(jax.random.key(0), new, 4000)
    assert (draws.shape, draws.dtype) == ((4000, 71, 2), np.float32)
    assert_allclose(draws[:, 0], draws[:, -1], atol=1e-6 if method == "direct" else 4e-3)
    size = covariance.max()
    assert_allclose(draws.mean(axis=0), mean, atol=0.07 * size**0.5)
    both = np.cov(np.concatenate([draws[..., 0].T, draws[..., 1].T]))
    assert_allclose(both, np.kron(np.eye(2), covariance[..., 0]), atol=0.08 * size)


@pytest.mark.slow
def test_draws_have_derivatives_at_repeated_eigenvalues_and_pass_through_the_data():
    key, far = jax.random.key(0), np.array([[50.0, 0], [0, 50], [0, 50]])
    draw = lambda scale: km.regress(scale * km.RBF(), X, y, NOISES).sample(key, far, 2)
    assert_allclose(jax.jit(jax.jacrev(draw))(2.0), draw(2.0) / 4, atol=1e-7)
    exact = km.regress(km.RBF(0.3), X, y, noise=0)
    assert_allclose(exact.sample(key, X, 2), [y, y], atol=1e-6)
    with pytest.raises(ValueError, match="not finite at row 1"):
        exact.sample(key, [[0, 0], [0, np.nan]], 2)
    with pytest.raises(ValueError, match="The covariance is 2000000 x 2000000"):
        exact.covariance(np.zeros((2_000_000, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_passes_through_jit_vmap_and_grad(route):
    build = jax.jit(jax.vmap(lambda a: km.regress(ROUTES[route][0](a), X, y, NOISES)))
    read = jax.vmap(lambda posterior: posterior.mean(NEW[:3]) + posterior.variance(NEW[:3]))

    def truth(a):
        mean, deviation = reference(route, a).predict(NEW[:3], return_std=True)
        return np.sum(mean + deviation**2)

    values = np.array([0.8, 1.4])
    slopes = jax.jit(jax.grad(lambda a: read(build(a)).sum()))(values)
    expected = [(truth(a + 1e-5) - truth(a - 1e-5)) / 2e-5 for a in values]
    assert_allclose(slopes, expected, rtol=1e-5)


@pytest.mark.slow
def test_interpolates_without_noise_and_variances_are_not_negative(float32):
    x = np.arange(12.0)
    posterior = km.regress(3.0 * km.RBF(0.8), x, np.sin(x), noise=0)
    assert_allclose(posterior.mean(x), np.sin(x), atol=1e-5)
    assert 0 <= posterior.variance(x).min() <= posterior.variance(x).max() < 1e-5


def test_columns_are_matched_by_name():
    frame = lambda X: pd.DataFrame(X, columns=["a", "b"])
    posterior = km.regress(ROUTES["dense"][0](0.8), frame(X), pd.Series(y), NOISES)
    mean = posterior.mean(frame(NEW[:3])[["b", "a"]])
    assert_allclose(mean, reference("dense", 0.8).predict(NEW[:3]))
    with pytest.raises(ValueError, match="differ in shape"):
        posterior.mean(NEW[:3, 0])


def test_prediction_never_holds_the_cross_matrix():
    posterior = km.regress(ROUTES["dense"][0](0.8), X, y, NOISES)
    many = jax.ShapeDtypeStruct((500_000, 2), float)
    compiled = jax.jit(lambda p, X: p.variance(X)).lower(posterior, many).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500_000 * len(X) * 8 / 4


def test_a_users_kernel_keeps_its_plain_fields():
    class Power(km.Kernel):
        degree: int

        def evaluate(self, s, t):
            return sum((s @ t) ** i for i in range(self.degree + 1))

    mean = km.regress(Power(1), X, y, NOISES).mean(NEW[:3])
    assert_allclose(mean, reference("features", 1.0).predict(NEW[:3]))


def conditioned(Q, K, noise, y=y):
    """The mean and covariance at the last points, if `Q` explains the data and `K` is the prior."""
    gain = np.linalg.solve(Q[: len(y), : len(y)] + noise * np.eye(len(y)), Q[: len(y), len(y) :]).T
    return gain @ y, K[len(y) :, len(y) :] - gain @ Q[: len(y), len(y) :]


FAR = np.r_[NEW[:3], [[9.0, 9], [9, 9.5]]]


@pytest.mark.parametrize(
    ("rule", "rank", "method"),
    [
        (lambda k: k, 8, "direct"),
        pytest.param(lambda k: k, 30, "direct", marks=pytest.mark.slow),
        pytest.param(
            lambda k: km.freeze(2.0 * k + km.Linear()), 8, "direct", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda k: km.weight(km.warp(k, jnp.flip), jnp.sum) * km.RBF(3.0),
            8,
            "iterative",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_nystrom_leaves_out_is_added_back(rule, rank, method, float32):
    small = rule(km.nystrom(km.RBF(0.5), X, rank))
    Q, K = (np.asarray(km.gram(k, np.r_[X, FAR]), float) for k in (small, rule(km.RBF(0.5))))
    mean, covariance = conditioned(Q, K, 0.1)
    posterior = km.regress(small, X, y, 0.1, method=method)
    assert_allclose(posterior.mean(FAR), mean, atol=1e-4)
    assert_allclose(posterior.variance(FAR), np.diag(covariance), rtol=1e-4)
    assert_allclose(posterior.covariance(FAR), covariance, rtol=1e-4, atol=1e-4)
    draws = posterior.sample(jax.random.key(0), FAR, 20_000)
    scale = np.outer(*2 * [np.diag(covariance) ** 0.5])
    assert_allclose(np.cov(draws.T) / scale, covariance / scale, atol=0.04)


def test_a_prior_mean_and_the_predictive_density(float32):
    Y, trend = np.c_[y, X[:, 1]], lambda x: 3 * x + 1
    posterior = km.regress(km.RBF(0.8), X, Y, 0.1, mean=trend)
    K = kernels.RBF(0.8)(np.r_[X, FAR])
    mean, covariance = conditioned(K, K, 0.1, Y - trend(X))
    assert_allclose(posterior.mean(FAR), mean + trend(FAR), atol=1e-5)
    expected = stats.norm.logpdf(
        FAR, mean + trend(FAR), np.sqrt(np.diag(covariance) + 0.1)[:, None]
    )
    assert_allclose(posterior.log_density(FAR, FAR), expected.sum(axis=1), rtol=1e-5)


@pytest.mark.slow
def test_the_chain_of_predictive_densities_is_the_evidence():
    def step(_, i):
        noise = jnp.where(jnp.arange(30) < i, NOISES, jnp.inf)
        posterior = km.regress(km.RBF(), X, y, noise, mean=0.5)
        return None, posterior.log_density(X, y, NOISES)[i]

    chain = jax.lax.scan(step, None, jnp.arange(30))[1].sum()
    assert chain == pytest.approx(km.log_marginal_likelihood(km.RBF(), X, y - 0.5, NOISES))
    with pytest.raises(ValueError, match="no noise that all points share"):
        km.regress(km.RBF(), X, y, NOISES).log_density(X, y)


@pytest.mark.slow
def test_fit_learns_a_mean_by_generalised_least_squares(float32):
    line = lambda beta, x: beta[0] + beta[1] * x[0]
    loss = lambda mean: -km.log_marginal_likelihood(km.RBF(), X, y, 0.1, mean=mean)
    D = np.c_[np.ones(30), X[:, 0]]
    white = np.linalg.solve(kernels.RBF()(X) + 0.1 * np.eye(30), D).T
    beta = km.fit(lambda beta: loss(lambda x: line(beta, x)), np.zeros(2)).params
    assert_allclose(beta, np.linalg.solve(white @ D, white @ y), rtol=1e-4)
    assert km.fit(loss, 0.0).params == pytest.approx(white[0] @ y / white[0].sum(), 1e-4)
    with pytest.raises(ValueError, match="mean must be one number"):
        loss(y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "method"),
    [
        ("dense", "direct"),
        ("features", "direct"),
        ("dense", "iterative"),
        ("dense", km.Inducing(NEW[:5])),
    ],
)
def test_an_infinite_noise_masks_a_point(route, method):
    kept = np.arange(30) % 3 > 0
    holes = np.where(kept[:, None], X, np.nan), np.where(kept, y, np.nan)

    def results(a, X, y, kept):
        problem = ROUTES[route][0](a), X, y, jnp.where(kept, a / 8, jnp.inf)
        posterior = km.regress(*problem, method=method)
        moments = (
            posterior.mean(FAR),
            posterior.variance(FAR),
            posterior.log_density(FAR, FAR[:, 0]),
        )
        scores = km.log_marginal_likelihood(*problem, method=method), km.leave_one_out(*problem)
        return jnp.hstack([*moments, *scores])

    both = jax.jit(lambda *data: jax.jvp(lambda a: results(a, *data), [0.8], [1.0]))
    found, expected = both(*holes, kept), both(X[kept], y[kept], kept[kept])
    assert_allclose(found[0], expected[0], rtol=1e-7, atol=1e-9)
    # The iterative slope of the evidence has a sampling error.
    assert_allclose(found[1], expected[1], rtol=0.5 if method == "iterative" else 1e-7, atol=1e-9)


def titsias(Z, scale=0.8, noise=0.1):
    """The bound, and the mean and covariance at FAR."""
    kernel, points = kernels.RBF(scale), np.r_[X, FAR]
    K, Q = kernel(points), kernel(points, Z) @ np.linalg.solve(kernel(Z), kernel(Z, points))
    evidence = stats.multivariate_normal(cov=Q[:30, :30] + noise * np.eye(30)).logpdf(y)
    return evidence - np.trace((K - Q)[:30, :30]) / 2 / noise, *conditioned(Q, K, noise)


def test_inducing_points_give_titsias_bound_and_posterior(float32):
    method, (bound, mean, covariance) = km.Inducing(NEW[5:11]), titsias(NEW[5:11])
    found = km.log_marginal_likelihood(km.RBF(0.8), X, y, 0.1, method=method)
    assert found == pytest.approx(bound, 1e-6)
    posterior = km.regress(km.RBF(0.8), X, y, 0.1, method=method)
    assert_allclose(posterior.mean(FAR), mean, atol=1e-6)
    assert_allclose(posterior.covariance(FAR), covariance, atol=1e-6)


@pytest.mark.slow
def test_the_bound_has_derivatives_in_the_inducing_points_and_reaches_the_evidence():
    bound = lambda method, scale=0.8, noise=0.1: km.log_marginal_likelihood(
        km.RBF(scale), X, y, noise, method=method
    )
    Z, move = NEW[5:11], NEW[11:17]
    along = lambda t: bound(km.Inducing(Z + t * move), 0.8 + t, 0.1 + t)
    below, at, above = (titsias(Z + t * move, 0.8 + t, 0.1 + t)[0] for t in (-1e-4, 0, 1e-4))
    slope, bend = jax.jit(lambda t: jax.jvp(jax.grad(along), [t], [1.0]))(0.0)
    assert_allclose([slope, bend], [(above - below) / 2e-4, (above - 2 * at + below) / 1e-8], 1e-4)
    assert not np.any(jax.tree.leaves(jax.grad(bound)(km.Inducing(km.Fixed(Z)))))
    for complete in 30, 1000, np.r_[X, X]:
        assert bound(km.Inducing(complete)) == pytest.approx(float(bound("direct")), abs=1e-6)
    normal = lambda f, y: jax.scipy.stats.norm.logpdf(y, f, 0.1**0.5)
    found = km.log_marginal_likelihood(km.RBF(0.8), X, y, likelihood=normal, method=km.Inducing(Z))
    assert found == pytest.approx(at)


@pytest.mark.slow
def test_fit_trains_inducing_points_in_a_frame(float32):
    t = np.random.default_rng(0).uniform(0, 10, 500)
    frame = pd.DataFrame({"t": t, "note": "text"})
    values = np.sin(t) + 0.1 * np.random.default_rng(1).normal(size=500)
    problem = lambda p: (p["kernel"], frame, values, p["noise"])
    loss = lambda p: -km.log_marginal_likelihood(*problem(p), method=p["method"])
    start = {"kernel": km.select(1.0 * km.RBF(), "t"), "noise": km.Positive(0.1)}
    exact = km.fit(lambda p: -km.log_marginal_likelihood(*problem(p)), start).loss
    chosen = km.fit(loss, start | {"method": km.Inducing(14)})
    assert chosen.converged and exact <= chosen.loss < exact + 0.5
    trained = km.fit(loss, start | {"method": km.Inducing(frame[t < 5][:10])}, steps=200)
    assert exact <= trained.loss < exact + 1
    posterior = km.regress(*problem(trained.params), method=trained.params["method"])
    assert np.abs(posterior.mean(frame) - np.sin(t)).max() < 0.08


def shifted(shift, x):
    return shift + x[0]


def student(scale, f, y):
    return jax.scipy.stats.t.logpdf(y, 3, f, scale)


STORED = {
    "classes": lambda a: km.classify(
        km.RBF(a), X, np.where(y > 0.3, "a", np.where(y > 0, "b", "c"))
    ),
    "masked": lambda a: km.regress(km.RBF(a), X, y, np.where(y > 0, a, np.inf), mean=a),
    "inducing": lambda a: km.classify(km.RBF(a), X, y > 0, method=km.Inducing(a * X[:4])),
    "functions": lambda a: km.regress(
        km.RBF(a),
        X,
        y,
        likelihood=functools.partial(student, a),
        mean=functools.partial(shifted, a),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_posteriors_save_and_load(name, tmp_path, precision):
    km.save(path := tmp_path / "posterior.npz", posterior := STORED[name](0.5))
    loaded = km.load(path, STORED[name](0.75) if name == "functions" else km.RBF())
    new = posterior.predict(FAR) if hasattr(posterior, "classes") else FAR[:, 0]
    assert_allclose(loaded.covariance(FAR), posterior.covariance(FAR), atol=1e-7)
    assert_allclose(loaded.log_density(FAR, new), posterior.log_density(FAR, new), rtol=1e-6)
    assert_array_equal(getattr(loaded, "classes", 0), getattr(posterior, "classes", 0), strict=True)


@pytest.mark.slow
def test_a_file_needs_the_same_functions(tmp_path):
    robust = lambda scale: km.regress(km.RBF(), X, y, likelihood=lambda f, y: student(scale, f, y))
    km.save(path := tmp_path / "posterior.npz", posterior := robust(0.5))
    assert_allclose((bare := km.load(path, km.RBF())).mean(FAR), posterior.mean(FAR))
    with pytest.raises(TypeError, match="lacks its likelihood"):
        bare.log_density(X, y)
    with pytest.raises(ValueError, match=r"likelihood .* has changed"):
        km.load(path, robust(0.6))
    km.save(path, km.regress(km.RBF(), X, y, 0.1, mean=jnp.sum))
    with pytest.raises(ValueError, match="has that mean as like"):
        km.load(path, km.RBF())
    with pytest.raises(ValueError, match=r"mean .* has changed"):
        km.load(path, km.regress(km.RBF(), X, y, 0.1, mean=jnp.max))


def test_a_rounded_posterior_is_refused(float32):
    posterior = km.regress(ROUTES["dense"][0](0.8), X, y, NOISES)
    assert_allclose(jax.jit(posterior.mean)(NEW[:3]), posterior.mean(NEW[:3]), atol=1e-6)
    with pytest.raises(ValueError, match="have been rounded"):
        jax.tree.map(lambda x: np.asarray(x, np.float32), posterior).mean(NEW[:3])


@pytest.mark.slow
def test_variances_from_many_points_equal_scikit_learn(precision):
    targets = np.sin(NEW[:, 0])
    model = GaussianProcessRegressor(kernels.RBF(0.3), alpha=0.01, optimizer=None)
    sd = model.fit(NEW, targets).predict(grid := 2 * NEW[:100], return_std=True)[1]
    found = km.regress(km.RBF(0.3), NEW, targets, 0.01).variance(grid)
    assert_allclose(found, sd**2, rtol=precision(1e-5, 1e-8))


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1.0, 1e-8])
def test_features_of_an_uncentred_year_equal_least_squares(noise):
    year = np.linspace(1950, 2020, 500)
    F = (year[:, None] / 1000) ** np.arange(6) * 1e3
    targets = np.sin(year / 30) + noise**0.5 * rng.normal(size=500)
    stacked = np.vstack([F / noise**0.5, np.eye(6)])
    weights = np.linalg.lstsq(stacked, np.append(targets / noise**0.5, np.zeros(6)), 1e-16)[0]
    assert_allclose(km.regress(km.Linear(), F, targets, noise).mean(F), F @ weights, atol=1e-7)
    misfit = np.sum((targets - F @ weights) ** 2) / noise + weights @ weights
    spread = 2 * np.log(np.linalg.svd(stacked)[1]).sum() + 500 * np.log(2 * np.pi * noise)
    evidence = km.log_marginal_likelihood(km.Linear(), F, targets, noise)
    assert evidence == pytest.approx(-(misfit + spread) / 2, rel=1e-6)
