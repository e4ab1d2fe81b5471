"""Fisher vectors of bags of descriptors, against scikit-image."""

import numpy as np

from bench.harness import Row, race

COMPONENTS, DIM = 64, 64


def _problem(bags, size, dtype):
    """A mixture, and bags from it as a list of NumPy arrays, the way both libraries take them."""
    from sklearn.mixture import GaussianMixture

    rng = np.random.default_rng(0)
    mixture = GaussianMixture(COMPONENTS, covariance_type="diag")
    mixture.weights_ = rng.dirichlet(np.full(COMPONENTS, 20)).astype(dtype)
    mixture.means_ = rng.normal(0, 0.5, (COMPONENTS, DIM)).astype(dtype)
    scales = rng.uniform(0.8, 1.2, (COMPONENTS, DIM)).astype(dtype)
    mixture.covariances_, mixture.precisions_cholesky_ = scales**2, 1 / scales
    draw = lambda k: mixture.means_[k] + scales[k] * rng.normal(size=(size, DIM)).astype(dtype)
    return mixture, [draw(k) for k in rng.integers(COMPONENTS, size=(bags, size))]


def kmjax(**options):
    from kmjax.models import gmm

    mixture, bags = _problem(**options)
    theta = gmm.from_sklearn(mixture)
    return lambda: gmm.fisher_vectors(theta, bags)


def scikit_image(**options):
    from skimage.feature import fisher_vector

    mixture, bags = _problem(**options)
    signs = np.repeat(np.int8([1, -1]), [COMPONENTS * (1 + DIM), COMPONENTS * DIM])
    return lambda: np.stack([fisher_vector(bag, mixture) * signs for bag in bags])


def main(bags: int = 500, size: int = 500) -> list[Row]:
    # scikit-image computes in the precision of its input, and kmjax in that of JAX's setting.
    return [
        race(
            f"Fisher vectors, {bags} bags of {size}, {COMPONENTS} components, d = {DIM}: "
            f"kmjax in float{64 if x64 else 32}, scikit-image in {dtype}",
            {"kmjax": kmjax, "scikit-image": scikit_image},
            tolerance=1e-9 if x64 else 1e-4,
            x64=x64,
            bags=bags,
            size=size,
            dtype=dtype,
        )
        for x64, dtype in ((False, "float64"), (False, "float32"), (True, "float64"))
    ]
