"""GPT-2 against a forward pass in NumPy, and its draws against the exact probabilities."""

import functools
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from scipy import special, stats

import kmjax as km
from kmjax.models import gpt2

WORDS, START = ["a", "b", "c", "<end>"], 3
WIDTH, INNER, HEADS, LAYERS, CONTEXT, EPSILON = 8, 12, 2, 2, 6, 1e-3
SETTINGS = {
    "model_type": "gpt2",
    "vocab_size": len(WORDS),
    "n_positions": CONTEXT,
    "n_embd": WIDTH,
    "n_inner": INNER,
    "n_layer": LAYERS,
    "n_head": HEADS,
    "bos_token_id": START,
    "layer_norm_epsilon": EPSILON,
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {
        "type": "WordLevel",
        "vocab": {word: i for i, word in enumerate(WORDS)},
        "unk_token": "<end>",
    },
}
KEY = jax.random.key(0)


def random_weights():
    normal = functools.partial(np.random.default_rng(0).normal, 0, 0.5)
    weights = {"wte.weight": normal((len(WORDS), WIDTH)), "wpe.weight": normal((CONTEXT, WIDTH))}
    layer = {
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "mlp.c_fc": (WIDTH, INNER),
        "mlp.c_proj": (INNER, WIDTH),
    }
    parts = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    for name, shape in (parts | {"ln_f": (WIDTH,)}).items():
        weights[f"{name}.weight"] = normal(shape) + (len(shape) == 1) / 2
        weights[f"{name}.bias"] = normal(shape[-1]) / 2
    return {name: value.astype(np.float32) for name, value in weights.items()}


WEIGHTS = random_weights()


def next_log_probs(prefix, weights=WEIGHTS):
    """The distribution of the token after `prefix`, one position and one head at a time."""
    w = {name: np.asarray(value, float) for name, value in weights.items()}
    dense = lambda name, x: x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPSILON)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][[START, *prefix]] + w["wpe.weight"][: len(prefix) + 1]
    for i in range(LAYERS):
        q, k, v = np.hsplit(dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x)), 3)
        mixed = np.zeros_like(x)
        for t, head in itertools.product(range(len(x)), np.split(np.arange(WIDTH), HEADS)):
            shares = special.softmax(k[: t + 1, head] @ q[t, head] / np.sqrt(len(head)))
            mixed[t, head] = shares @ v[: t + 1, head]
        x = x + dense(f"h.{i}.attn.c_proj", mixed)
        h = dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(f"h.{i}.mlp.c_proj", h)
    return special.log_softmax(w["wte.weight"] @ norm("ln_f", x)[-1])


def log_prob(tokens, prompt=(), weights=WEIGHTS):
    return sum(next_log_probs([*prompt, *tokens[:i]], weights)[t] for i, t in enumerate(tokens))


@jax.jit
def log_densities(model, theta, texts):
    return jax.vmap(model.log_density, (None, 0))(theta, texts)


def assert_drawn_from(draws, log_probs):
    """Pearson's test that the rows of `draws` have the probabilities in a dict of outcomes."""
    counts = np.array([np.all(draws == outcome, axis=1).sum() for outcome in log_probs])
    assert counts.sum() == len(draws)
    assert stats.chisquare(counts, len(draws) * np.exp(list(log_probs.values()))).pvalue > 1e-4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    stored = {f"transformer.{name}": value for name, value in WEIGHTS.items()}
    save_file(stored | {"transformer.h.0.attn.bias": np.ones(3)}, folder / "model.safetensors")
    return folder


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def model(folder):
    return gpt2.load(folder)[0]


@pytest.fixture
def tokenizer(folder):
    return gpt2.load(str(folder))[1]


def test_texts_and_completions_match_numpy_whatever_the_padding(folder, precision):
    model, tokenizer = gpt2.load(folder, dtype=precision(None, jnp.float64))
    strings = ["a", "c a b b a c", "b c"]
    texts = tokenizer.encode(strings, prompts=["", "", "c a"])
    expected = [log_prob([0]), log_prob([2, 0, 1, 1, 0, 2]), log_prob([1, 2], [2, 0])]
    found = log_densities(model, {}, texts)
    assert_allclose(found, expected, rtol=precision(1e-5, 1e-12))
    assert tokenizer.decode(texts) == strings
    for padded in texts[0].tokens, texts[1]:
        padded.values[~padded.mask] = -100
    assert_array_equal(log_densities(model, {}, texts), found)
    texts[1].values[0, 0], texts[0].tokens.values[1, 2] = -1, len(WORDS)
    assert_array_equal(np.isnan(log_densities(model, {}, texts)), [True, True, False])


def test_bfloat16_weights_keep_their_type_and_give_float32(folder, copy):
    halved = {name: value.astype(jnp.bfloat16) for name, value in WEIGHTS.items()}
    save_file(halved, copy / "model.safetensors")
    model, tokenizer = gpt2.load(copy)
    for name, value in gpt2.load(folder, dtype=jnp.bfloat16)[0].weights.items():
        assert value.dtype == model.weights[name].dtype == jnp.bfloat16
        assert_array_equal(np.asarray(value), np.asarray(model.weights[name]))
    texts = tokenizer.encode(["c a b b"])
    found = log_densities(model, {}, texts)
    assert found.dtype == jnp.float32
    assert_allclose(found, log_prob([2, 0, 1, 1], weights=halved), rtol=0.03)
    for theta in {}, {"h.0.attn.c_attn.weight": WEIGHTS["h.0.attn.c_attn.weight"]}:
        assert jax.eval_shape(model.sampler(texts), KEY, theta)[1].values.shape == (4,)


def test_the_sampler_draws_from_theta_with_the_given_prompts_and_lengths(model):
    theta = {"ln_f.weight": WEIGHTS["ln_f.weight"] / 2}
    sampler = model.sampler(model.pad([[0, 0, 0], [0, 0]], prompts=[[], [2, 1]]))
    drawn = jax.jit(jax.vmap(sampler, (0, None)))(jax.random.split(KEY, 20_000), theta)
    prefixes, labels = jax.device_get(drawn)
    assert_array_equal(prefixes.tokens.values[:, 0], START)
    assert_array_equal(prefixes.tokens.values[:, 1:], labels.values[:, :-1])
    for prompt, length in ((), 3), ((2, 1), 2):
        rows = prefixes.prompt_length == len(prompt)
        assert abs(rows.mean() - 0.5) < 0.02
        assert_array_equal(labels.mask[rows].sum(axis=1), length)
        outcomes = itertools.product(range(len(WORDS)), repeat=length)
        exact = {prompt + x: log_prob(x, prompt, WEIGHTS | theta) for x in outcomes}
        assert_drawn_from(labels.values[rows, : len(prompt) + length], exact)


@pytest.mark.slow
def test_labels_are_drawn_apart_on_the_real_prefixes(model):
    prefixes, real = jax.tree.map(lambda x: x[0], model.pad([[1, 0]], prompts=[[2]], length=4))
    draw = jax.jit(jax.vmap(model.draw_labels, (0, None, None)))
    labels = jax.device_get(draw(jax.random.split(KEY, 20_000), {}, prefixes))
    assert (labels.mask == real.mask).all()
    exact = np.add.outer(next_log_probs([2]), next_log_probs([2, 1]))
    assert_drawn_from(labels.values[:, real.mask], dict(np.ndenumerate(exact)))


@pytest.mark.slow
def test_the_kernel_of_selected_weights_compares_batches_of_other_lengths(model):
    theta = model.select("*.mlp.*.weight")
    assert set(theta) == {f"h.{i}.mlp.{x}.weight" for i in (0, 1) for x in ("c_fc", "c_proj")}
    texts, queries = model.pad([[0, 1, 2, 1], [2, 2]]), model.pad([[1]], prompts=[[0, 0]])
    flat, unravel = ravel_pytree({name: np.asarray(value, float) for name, value in theta.items()})
    score = jax.grad(lambda flat, text: model.log_density(unravel(flat), text))
    scores = functools.partial(jax.jit(jax.vmap(score, (None, 0))), flat)
    found = km.gram(km.Fisher(model.log_density, theta, km.Identity()), texts, queries)
    assert_allclose(found, scores(texts) @ scores(queries).T, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["texts", "labels"])
def test_the_sampled_informations_approach_the_exact_sums(model, source):
    theta, like = model.select("ln_f.bias"), model.pad([[1, 2]])
    every = model.pad(list(itertools.product(range(len(WORDS)), repeat=2)))
    if source == "texts":
        information = km.Sampled(model.sampler(like), KEY, 20_000)
    else:
        information = km.Conditional(like[0], km.Sampled(model.draw_labels, KEY, 20_000))
        every = jax.tree.map(lambda x: x.repeat(len(WORDS) ** 2, axis=0), like[0]), every[1]
    both = jax.jit(jax.vmap(jax.value_and_grad(model.log_density), (None, 0)))
    values, scores = both(theta, every)
    scores = scores["ln_f.bias"]
    exact = scores.T * np.exp(values) @ scores + np.eye(WIDTH)
    k = km.Fisher(model.log_density, theta, information, damping=1.0)
    assert_allclose(km.information(k), exact, atol=0.03 * np.abs(exact - np.eye(WIDTH)).max())
    assert_allclose(km.diag(k, every), np.diag(scores @ np.linalg.solve(exact, scores.T)), rtol=0.1)


def test_a_kernel_passes_the_held_weights_as_arguments(monkeypatch):
    held, logits = [], gpt2.Model.logits

    def recording(self, theta, prefixes):
        held.extend(self.weights.values())
        return logits(self, theta, prefixes)

    small = gpt2.initialize(KEY, gpt2.Config(vocabulary=3, context=4, width=4, layers=1, heads=2))
    monkeypatch.setattr(gpt2.Model, "logits", recording)
    theta, texts = small.select("ln_f.bias"), small.pad([[0, 1]])
    jax.eval_shape(lambda: km.score(small.log_density, theta, texts))
    assert held and all(isinstance(weight, jax.core.Tracer) for weight in held)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: t.encode(["a", ""]), "Text 1 is empty"),
        (lambda m, t: t.encode([]), "no texts"),
        (lambda m, t: t.encode("a b"), "must be a list"),
        (lambda m, t: t.encode([[0]]), "must be a string"),
        (lambda m, t: t.encode(["a " * 4], prompts=["b " * 3]), "7 tokens.*context of 6"),
        (lambda m, t: t.encode(["a b c"], length=2), "3 tokens.*length=2"),
        (lambda m, t: t.encode(["a"], length=7), "length=7 is more"),
        (lambda m, t: t.encode(["a"], prompts=["a", "b"]), "2 prompts for 1 texts"),
        (lambda m, t: m.pad([[0, 4]]), "Text 0 holds the token 4"),
        (lambda m, t: m.pad(["a b"]), "integer tokens"),
        (lambda m, t: m.select("mlp"), "No weight matches 'mlp'"),
        (lambda m, t: m.select(), "needs a pattern"),
        (lambda m, t: m.sampler(["a"]), "takes a batch"),
        (lambda m, t: m.log_density({}, np.arange(3)), "one point of tokenizer.encode"),
        (lambda m, t: m.log_density({}, m.pad([[0], [1]])), "use jax.vmap"),
        (lambda m, t: m.sampler(m.pad([[0]]))(KEY, {"wte": 0}), "no weight 'wte'"),
        (lambda m, t: m.sampler(m.pad([[0]]))(KEY, {"ln_f.bias": 0}), "must have shape"),
        (lambda m, t: gpt2.Config(4, 4, width=8, layers=1, heads=3), "heads must divide"),
        (lambda m, t: gpt2.initialize(KEY, m.config, int), "float type"),
    ],
)
def test_bad_input_names_its_fault(model, tokenizer, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model, tokenizer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type='llama'"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"n_layer": 3}, "'h.2.ln_1.weight'.*lacks it"),
        ({"n_layer": 1}, "'h.1.*does not use"),
        ({"num_hidden_layers": 1}, "'h.1.*does not use"),
        ({"n_inner": None}, r"\(8, 32\).*has shape \(8, 12\)"),
    ],
)
def test_a_checkpoint_of_another_network_is_refused(copy, change, message):
    (copy / "config.json").write_text(json.dumps(SETTINGS | change))
    with pytest.raises(ValueError, match=message):
        gpt2.load(copy)


def test_the_other_names_of_the_settings_are_read(copy, model):
    renamed = {"n_head": "num_attention_heads", "n_embd": "hidden_size"}
    settings = {renamed.get(name, name): value for name, value in SETTINGS.items()}
    (copy / "config.json").write_text(json.dumps(settings))
    assert gpt2.load(copy)[0].config == model.config


def test_a_stored_output_layer_must_be_the_embedding(copy, model):
    store = lambda head: save_file(WEIGHTS | {"lm_head.weight": head}, copy / "model.safetensors")
    store(WEIGHTS["wte.weight"].copy())
    assert gpt2.load(copy)[0].weights.keys() == model.weights.keys()
    store(2 * WEIGHTS["wte.weight"])
    with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
        gpt2.load(copy)


def test_a_missing_file_or_folder_is_named(copy):
    (copy / "model.safetensors").unlink()
    for source, missing in (copy, "model.safetensors"), (str(copy / "nowhere"), "config.json"):
        with pytest.raises(FileNotFoundError, match=f"There is no .*{missing}\\. A"):
            gpt2.load(source)


@pytest.mark.parametrize("library", ["huggingface_hub", "safetensors", "tokenizers"])
def test_a_missing_extra_gives_the_install_command(folder, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[gpt2]"')):
        gpt2.load("distilbert/distilgpt2" if library == "huggingface_hub" else folder)


@pytest.mark.slow
def test_importing_the_models_loads_no_extra():
    code = (
        "import sys, kmjax.models.gpt2\n"
        "assert not {'huggingface_hub', 'safetensors', 'tokenizers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.slow
def test_distilgpt2_matches_transformers(float32):
    """The values are from transformers 5.27.1 in float64, with `<|endoftext|>` before each text."""
    strings = [
        "The quick brown fox jumps over the lazy dog.",
        "Naïve cafés cost €3,\n or more",
        " Paris, of course.",
    ]
    expected = [-56.06600004, -67.45661064, -16.93550290]
    for dtype, tolerance in (None, 1e-5), (jnp.bfloat16, 0.02):
        model, tokenizer = gpt2.load("distilbert/distilgpt2", dtype=dtype)
        texts = tokenizer.encode(strings, prompts=["", "", "The capital of France is"])
        assert_allclose(log_densities(model, {}, texts), expected, rtol=tolerance)
    assert tokenizer.decode(texts) == strings
