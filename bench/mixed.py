"""A logit with a random intercept, against lme4: estimates and standard errors."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.harness import race

# One R process loads the data and the package, and then fits once for each line that it reads.
_LME4 = """
suppressMessages(library(lme4))
data <- read.csv(commandArgs(TRUE)[1])
input <- file("stdin", "r")
cat("ready\\n")
while (length(readLines(input, 1))) {
  fit <- glmer(y ~ a + b + c + (1 | group), data, binomial, nAGQ = 20)
  cat(fixef(fit), getME(fit, "theta"), sqrt(diag(as.matrix(vcov(fit)))), "\\n")
  flush(stdout())
}
"""


def _problem(groups, size):
    rng = np.random.default_rng(0)
    X = np.concatenate([np.ones((groups, size, 1)), rng.normal(size=(groups, size, 3))], axis=2)
    logits = X @ [-0.5, 1, 0.5, 0] + rng.normal(size=(groups, 1))
    return X, (rng.logistic(size=(groups, size)) < logits).astype(float)


def kmjax(groups, size):
    import jax
    from jax.scipy.stats import norm

    import kmjax as km

    def joint(theta, z, group):
        x, y = group
        logs = jax.nn.log_sigmoid((2 * y - 1) * (x @ theta["beta"] + z))
        return norm.logpdf(z, 0, theta["sd"]) + logs.sum()

    points = _problem(groups, size)

    def work():
        log_density = km.marginal(joint, km.Continuous())
        theta = km.mle(log_density, {"beta": np.zeros(4), "sd": km.Positive(1)}, points).params
        table = km.summary(km.Fisher(log_density, theta, km.Observed(points)), points)
        return table.estimate, table.error[:4]

    return work


def lme4(groups, size):
    if not shutil.which("Rscript"):
        raise ImportError("R is not installed")
    X, y = _problem(groups, size)
    table = np.c_[y.ravel(), X.reshape(-1, 4)[:, 1:], np.repeat(np.arange(groups), size)]
    with tempfile.TemporaryDirectory() as folder:
        script, data = Path(folder, "fit.R"), Path(folder, "data.csv")
        np.savetxt(data, table, delimiter=",", header="y,a,b,c,group", comments="")
        script.write_text(_LME4)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        r = subprocess.Popen(["Rscript", script, data], **pipes)
        if not r.stdout.readline():
            raise ImportError("R lacks lme4")

    def work():
        r.stdin.write("fit\n")
        return tuple(np.split(np.array(r.stdout.readline().split(), float), [5]))

    return work


def main(groups=3000):
    case = f"Logit with a random intercept, {groups:,} groups of 8: estimates and standard errors"
    return [race(case, {"kmjax": kmjax, "lme4": lme4}, tolerance=1e-3, groups=groups, size=8)]
