import jax
import pytest

jax.config.update("jax_enable_x64", True)

# These spend their time compiling, and compile 40% faster without XLA's optimisations.
UNOPTIMISED = ("tests/density/", "tests/learn/", "tests/test_docs.py", "tests/test_testing.py")


def pytest_addoption(parser):
    text = "also run the slow tests, and compile every test with full optimisation"
    parser.addoption("--thorough", action="store_true", help=text)


@pytest.fixture(autouse=True)
def effort(request):
    thorough = request.config.getoption("--thorough")
    if request.node.get_closest_marker("slow") and not thorough:
        pytest.skip("slow: run with --thorough")
    quick = not thorough and request.node.nodeid.startswith(UNOPTIMISED)
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture
def float32():
    """Run the test with x64 off, as JAX does by default. Other tests run in float64."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    """Run the test in both precisions. Gives `pick(for_float32, for_float64)`, for tolerances."""
    wide = request.param == "float64"
    with jax.enable_x64(wide):
        yield lambda single, double: double if wide else single
