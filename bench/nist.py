"""`fit`, `mle` and SciPy on NIST's nonlinear regressions: `python -m bench.nist FOLDER`.

The folder holds the 27 `.dat` files of NIST's Statistical Reference Datasets.
"""

import re
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy.optimize import least_squares

import kmjax as km


def _read(path):
    """The model, x, y, the two starts and the certified sum of squares of one file."""
    text = path.read_text()
    starts = np.array(re.findall(r"^\s*b\d+ =\s+(\S+)\s+(\S+)", text, re.M), float).T
    certified = float(re.search(r"Residual Sum of Squares:\s+(\S+)", text)[1])
    y, *x = np.loadtxt(text[text.rindex("Data:") :].splitlines()[1:]).T
    y, x = (np.log(y), np.stack(x, axis=1)) if path.stem == "Nelson" else (y, x[0])
    return MODELS[path.stem], x, y, starts, certified


def _saturation(b, x, xp):
    return b[0] * (1 - xp.exp(-b[1] * x))


def _decay(b, x, xp):
    return xp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _exponentials(b, x, xp):
    return sum(b[i] * xp.exp(-b[i + 1] * x) for i in (0, 2, 4))


def _peaks(b, x, xp):
    peaks = (b[i] * xp.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * xp.exp(-b[1] * x) + sum(peaks)


def _rational(b, x, xp):
    degree = len(b) // 2
    above = sum(b[i] * x**i for i in range(degree + 1))
    return above / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))


def _cycles(b, x, xp):
    angles = {1: 2 * np.pi * x / 12, 4: 2 * np.pi * x / b[3], 7: 2 * np.pi * x / b[6]}
    return b[0] + sum(b[i] * xp.cos(a) + b[i + 1] * xp.sin(a) for i, a in angles.items())


MODELS = {
    **dict.fromkeys(["BoxBOD", "Misra1a"], _saturation),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], _decay),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _exponentials),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _peaks),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], _rational),
    "Bennett5": lambda b, x, xp: b[0] * (b[1] + x) ** (-1 / b[2]),
    "DanWood": lambda b, x, xp: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x, xp: b[0] / b[1] * xp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "MGH09": lambda b, x, xp: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x, xp: b[0] * xp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x, xp: b[0] + b[1] * xp.exp(-x * b[3]) + b[2] * xp.exp(-x * b[4]),
    "Misra1b": lambda b, x, xp: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x, xp: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x, xp: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, xp: b[0] - b[1] * x[..., 0] * xp.exp(-b[2] * x[..., 1]),
    "Rat42": lambda b, x, xp: b[0] / (1 + xp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x, xp: b[0] / (1 + xp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x, xp: b[0] - b[1] * x - xp.arctan(b[2] / (x - b[3])) / np.pi,
}


def _by_fit(model, x, y, start):
    result = km.fit(lambda b: jnp.sum((model(b, x, jnp) - y) ** 2), start)
    return result.params, result.converged


def _by_mle(model, x, y, start):
    log_density = lambda theta, row: norm.logpdf(row[1], model(theta[0], row[0], jnp), theta[1])
    result = km.mle(log_density, (start, km.Positive(1.0)), (x, y))
    return result.params[0], result.converged


def _by_scipy(model, x, y, start):
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    with np.errstate(all="ignore"):
        result = least_squares(lambda b: model(b, x, np) - y, start, "cs", **tight)
    return result.x, result.success


def main(folder):
    problems = {name: _read(Path(folder) / f"{name}.dat") for name in MODELS}
    for label, method in {"fit": _by_fit, "mle": _by_mle, "least_squares": _by_scipy}.items():
        reached, notes = 0, []
        for name, (model, x, y, starts, certified) in problems.items():
            for number, start in enumerate(starts, 1):
                b, converged = method(model, x, y, start)
                # Lanczos1's certified sum is the round-off of its data.
                is_reached = np.sum((model(b, x, np) - y) ** 2) < certified * (1 + 1e-6) + 1e-22
                reached += is_reached
                if not (is_reached and converged):
                    outcome = "reached" if is_reached else "missed"
                    notes.append(f"{name} {number}: {outcome}, converged={converged}")
        print(f"{label}: {reached} of {2 * len(problems)}", *notes, sep="\n  ", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
