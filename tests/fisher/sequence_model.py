"""A small network on sequences of words, with its scores and its informations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

WORDS, WIDTH, HIDDEN, LENGTH = 7, 6, 96, 4
RNG = np.random.default_rng(0)
normal = lambda *shape: (RNG.normal(size=shape) / shape[0] ** 0.5).astype("float32").astype(float)
THETA = {
    "bias": normal(HIDDEN),
    "down": normal(HIDDEN, 3),
    "table": normal(WORDS, WIDTH) * 3,
    "up": normal(WIDTH, HIDDEN),
    "wide": normal(WIDTH, 24),
}
SIZE = sum(x.size for x in THETA.values())


def points(n):
    return RNG.integers(WORDS, size=(n, LENGTH)), RNG.integers(3, size=n)


def forward(theta, words, nudges=(0, 0, 0, 0)):
    """The logits, and the input of each matrix. Nudges are added to their outputs."""
    one_hot, h = jnp.eye(WORDS)[words], theta["table"][words] + nudges[1]
    hidden = jnp.tanh(h @ theta["up"] + nudges[2] + theta["bias"][None])
    gate = jnp.tanh(h @ theta["wide"] + nudges[3]).mean()
    outputs = (hidden @ theta["down"] + nudges[0]) * jnp.arange(1.0, len(words) + 1)[:, None]
    return outputs.mean(axis=0) * (1 + gate), [hidden, one_hot, h, h]


def log_density(theta, point):
    return jax.nn.log_softmax(forward(theta, point[0])[0])[point[1]]


def draw_label(key, theta, words):
    return jax.random.categorical(key, forward(theta, words)[0])


@jax.jit
def _factors(theta, X):
    def one(words, label):
        def value(nudges):
            logits, inputs = forward(theta, words, nudges)
            return jax.nn.log_softmax(logits)[label], inputs

        zeros = [jnp.zeros((LENGTH, n)) for n in (3, WIDTH, HIDDEN, 24)]
        return jax.value_and_grad(value, has_aux=True)(zeros)

    return jax.vmap(one)(*X)


def factors(X, theta=THETA):
    """The probability of each point, and the inputs and output gradients of each matrix."""
    with jax.enable_x64(True):
        (values, inputs), gradients = jax.tree.map(np.asarray, _factors(theta, X))
    return np.exp(values), list(zip(inputs, gradients, strict=True))


def scores(X, theta=THETA):
    pairs = factors(X, theta)[1]
    matrices = [np.einsum("ntp,ntq->npq", a, g).reshape(len(a), -1) for a, g in pairs]
    return np.hstack([pairs[2][1].sum(axis=1), *matrices])


def with_all_labels(words):
    """Each sequence with each label, and the weights of the model's own information."""
    X = np.repeat(words, 3, axis=0), np.tile(np.arange(3), len(words))
    return X, factors(X)[0] / len(words)


def full(X, weights=None, theta=THETA):
    S = scores(X, theta)
    return S.T * (1 / len(S) if weights is None else weights) @ S


def kronecker(X, weights=None, theta=THETA):
    """The dense matrix of EK-FAC: the diagonal of the information in the basis of the factors."""
    weights = np.full(len(X[1]), 1 / len(X[1])) if weights is None else weights
    vectors = lambda x: np.linalg.eigh(np.einsum("n,ntp,ntq->pq", weights, x, x))[1]
    bases = [np.kron(vectors(a), vectors(g)) for a, g in factors(X, theta)[1]]
    U = block_diag(np.eye(HIDDEN), *bases)
    return U * (weights @ (scores(X, theta) @ U) ** 2) @ U.T


def kernel(information, share, X, Y, theta=THETA):
    """The Gram matrix under a damping that is this share of the mean diagonal entry."""
    damped = information + share * np.trace(information) / SIZE * np.eye(SIZE)
    return scores(X, theta) @ np.linalg.solve(damped, scores(Y, theta).T)


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
