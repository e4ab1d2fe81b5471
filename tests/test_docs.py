"""Runs the Python blocks of each page in order, and each docstring example, as a reader would."""

import doctest
import re
import sys
import types
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest

import kmjax as km

matplotlib.use("agg")
ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): blocks
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize(
    "page", [pytest.param(x, marks=[] if x == "README.md" else pytest.mark.slow) for x in PAGES]
)
def test_page_runs(page, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    jax.config.update("jax_enable_x64", False)
    try:
        for number, block in enumerate(PAGES[page], 1):
            exec(compile(block, f"{page}, block {number}", "exec"), vars(module))
    finally:
        jax.config.update("jax_enable_x64", True)
    arrays = {name: x for name, x in vars(module).items() if isinstance(x, jax.Array)}
    floats = {name: x for name, x in arrays.items() if jax.numpy.issubdtype(x.dtype, float)}
    assert [name for name, x in floats.items() if jax.numpy.isnan(x).any()] == []


EXAMPLES = [name for name in km.__all__ if ">>>" in (getattr(km, name).__doc__ or "")]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "gram" else pytest.mark.slow) for x in EXAMPLES]
)
def test_docstring_example(float32, name):
    names = {"jax": jax, "jnp": jax.numpy, "km": km, "np": np}
    example = doctest.DocTestParser().get_doctest(getattr(km, name).__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(example) == (0, len(example.examples))
