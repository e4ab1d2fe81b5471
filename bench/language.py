"""Fisher kernels of language models, in float32. Each case also runs alone, by the name shown.

language.mlp          the MLP matrices of distilgpt2, against the scores of `vmap(grad)`
language.everything   all of distilgpt2's weights, for each structure
language.kronecker    EK-FAC for a small GPT, against kronfluence
"""

import itertools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bench.devices import on_gpu, sized, to_torch
from bench.harness import Row, race

MLP = "*.mlp.*.weight"
# This is about 1 in 250 of the largest eigenvalue, so a plain float32 solve is accurate.
DAMPING = 10.0

SUBJECTS = "The old sailor", "A young doctor", "My quiet neighbour", "The tired teacher"
DEEDS = "painted a small boat", "found the missing letter", "sold three green apples"
SETTINGS = (
    "near the harbour before the storm came",
    "at the market on a cold morning",
    "behind the station while the town slept",
)


def distilgpt2(pattern, n, queries, length=12):
    """The model, its theta, `n` sentences and the queries, all cut to `length` tokens."""
    from kmjax.models import gpt2

    model, tokenizer = gpt2.load("distilbert/distilgpt2")
    sentences = [" ".join(parts) for parts in itertools.product(SUBJECTS, DEEDS, SETTINGS)]
    order = np.random.default_rng(0).permutation(len(sentences))
    tokens = [tokenizer.tokenize(sentences[i])[:length] for i in order]
    X, Q = model.pad(tokens[:n], length=length), model.pad(tokens[-queries:], length=length)
    return model, model.select(pattern), *jax.device_put((X, Q))


def kmjax_mlp(n, queries, damping):
    import kmjax as km

    model, theta, X, Q = distilgpt2(MLP, n, queries)
    information = km.Empirical(X) if damping else km.Identity()
    k = km.Fisher(model.log_density, theta, information, damping=damping)
    return lambda: km.gram(k, X, Q)


def vmap_grad(n, queries, damping):
    """With damping it solves an n x n system, as S (S'S / n + d)^-1 = (S S' / n + d)^-1 S."""

    def inner(S, T):
        return sum(jnp.einsum("nij,mij->nm", S[name], T[name]) for name in S)

    @jax.jit
    def gram(model, theta, X, Q):
        scores = jax.vmap(jax.grad(model.log_density), (None, 0))
        S = scores(theta, X)
        plain = inner(S, scores(theta, Q))
        return jnp.linalg.solve(inner(S, S) / n + damping * jnp.eye(n), plain) if damping else plain

    problem = distilgpt2(MLP, n, queries)
    return lambda: gram(*problem)


def mlp(n=32, queries=4) -> list[Row]:
    return [
        race(
            f"distilgpt2's MLP matrices (28 million weights), {name}, {n} x {queries} sentences "
            "of 12 tokens",
            {"kmjax": kmjax_mlp, "vmap(grad)": vmap_grad},
            tolerance=tolerance,
            n=n,
            queries=queries,
            damping=damping,
        )
        for name, damping, tolerance in (
            ("Identity", 0.0, 1e-4),
            ("damped Empirical", DAMPING, 1e-3),
        )
    ]


def kmjax_everything(n, queries, structure):
    import kmjax as km

    model, theta, X, Q = distilgpt2("*", n, queries)
    if structure == "Identity":
        k = km.Fisher(model.log_density, theta, km.Identity())
    else:
        options = {"structure": structure, "damping": km.Relative(0.1)}
        k = km.Fisher(model.log_density, theta, km.Empirical(X), **options)
    return lambda: km.gram(k, X, Q)


def everything(n=32, queries=4, structures=("Identity", "diagonal", "kronecker", "full")):
    rows = []
    for structure in structures:
        case = f"all of distilgpt2 (82 million weights), {structure}, {n} x {queries} sentences"
        options = {"n": n, "queries": queries, "structure": structure}
        try:
            rows.append(race(case, {"kmjax": kmjax_everything}, tolerance=0, **options))
        except ValueError as refusal:
            print(f"\n{case}\n  {'kmjax':<14} refused: {refusal}", flush=True)
    return rows


LAYERS, WIDTH, HEADS, WORDS, LENGTH = 4, 256, 4, 2048, 64
# This is about a tenth of the mean diagonal entry of the small GPT's information.
SMALL_DAMPING = 3e-3


def small_config():
    from kmjax.models import gpt2

    return gpt2.Config(vocabulary=WORDS, context=LENGTH, width=WIDTH, layers=LAYERS, heads=HEADS)


def random_tokens(n, queries):
    return np.split(np.random.default_rng(0).integers(WORDS, size=(n + queries, LENGTH)), [n])


def kmjax_kronecker(weights, n, queries, fitted):
    import kmjax as km
    from kmjax.models import gpt2

    model = gpt2.Model(small_config(), jax.device_put(dict(np.load(weights))))
    X, Q = jax.device_put([model.pad(tokens) for tokens in random_tokens(n, queries)])
    options = {"structure": "kronecker", "damping": SMALL_DAMPING}
    k = km.Fisher(model.log_density, model.select(MLP), km.Empirical(X), **options)
    k = km.freeze(k) if fitted else k
    return lambda: km.gram(k, X, Q)


def torch_twin(weights):
    """The small GPT in PyTorch.

    kronfluence scores a `Linear` with its bias, so the biases are added outside those modules.
    """
    import torch
    from torch.nn import functional

    class Twin(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.held = {name: to_torch(value) for name, value in weights.items()}
            self.scored = torch.nn.ModuleDict()
            for i, part in itertools.product(range(LAYERS), ("c_fc", "c_proj")):
                matrix = self.held.pop(f"h.{i}.mlp.{part}.weight")
                layer = torch.nn.Linear(*matrix.shape, bias=False)
                layer.weight.data = matrix.T.contiguous()
                self.scored[f"{part}_{i}"] = layer

        def normalize(self, name, x):
            scale, bias = self.held[f"{name}.weight"], self.held[f"{name}.bias"]
            return functional.layer_norm(x, (WIDTH,), scale, bias)

        def linear(self, name, x):
            return functional.linear(x, self.held[f"{name}.weight"].T, self.held[f"{name}.bias"])

        def mlp_linear(self, i, part, x):
            return self.scored[f"{part}_{i}"](x) + self.held[f"h.{i}.mlp.{part}.bias"]

        def forward(self, tokens):
            x = self.held["wte.weight"][tokens] + self.held["wpe.weight"]
            for i in range(LAYERS):
                joined = self.linear(f"h.{i}.attn.c_attn", self.normalize(f"h.{i}.ln_1", x))
                parts = joined.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
                mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
                x = x + self.linear(f"h.{i}.attn.c_proj", mixed.transpose(1, 2).flatten(2))
                inner = self.mlp_linear(i, "c_fc", self.normalize(f"h.{i}.ln_2", x))
                x = x + self.mlp_linear(i, "c_proj", functional.gelu(inner, approximate="tanh"))
            return functional.linear(self.normalize("ln_f", x), self.held["wte.weight"])

    return Twin()


def kronfluence(weights, n, queries, fitted):
    import torch
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
    from torch.nn import functional

    class LanguageModelling(Task):
        def compute_train_loss(self, batch, model, sample=False):
            (labels,) = batch
            # Each sequence follows the start token, which is 0.
            logits = model(functional.pad(labels[:, :-1], (1, 0)))
            return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    X, Q = (torch.utils.data.TensorDataset(torch.from_numpy(x)) for x in random_tokens(n, queries))
    batch_size = sized(16, 512)
    task, folder = LanguageModelling(), str(Path(weights).parent)
    model = prepare_model(torch_twin(dict(np.load(weights))), task)
    analyzer = Analyzer(
        "bench", model, task, cpu=not on_gpu(), disable_tqdm=True, output_dir=folder
    )

    def fit():
        analyzer.fit_all_factors(
            "factors",
            X,
            per_device_batch_size=batch_size,
            factor_args=FactorArguments(strategy="ekfac", use_empirical_fisher=True),
            overwrite_output_dir=True,
        )

    def work():
        if not fitted:
            fit()
        analyzer.compute_pairwise_scores(
            "scores",
            "factors",
            query_dataset=Q,
            train_dataset=X,
            per_device_query_batch_size=queries,
            per_device_train_batch_size=batch_size,
            score_args=ScoreArguments(damping_factor=SMALL_DAMPING),
            overwrite_output_dir=True,
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"].T.numpy()

    if fitted:
        fit()
    return work


def kronecker(n=None, queries=32) -> list[Row]:
    from kmjax.models import gpt2

    n = n or sized(512, 16_384)
    with tempfile.TemporaryDirectory() as folder:
        # The weights go through a file, so that no JAX work adds to kronfluence's peak.
        weights = Path(folder) / "weights.npz"
        np.savez(weights, **gpt2.initialize(jax.random.key(0), small_config()).weights)
        return [
            race(
                f"GPT of {LAYERS} layers and width {WIDTH}, EK-FAC of the MLP matrices, {n} x "
                f"{queries} sequences of {LENGTH} tokens, {stage}",
                {"kmjax": kmjax_kronecker, "kronfluence": kronfluence},
                tolerance=2e-3,
                weights=weights,
                n=n,
                queries=queries,
                fitted=fitted,
            )
            for stage, fitted in (("fit and score", False), ("score alone", True))
        ]


def main() -> list[Row]:
    return [*mlp(), *everything(), *kronecker()]
