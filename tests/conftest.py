import jax
import pytest

jax.config.update("jax_enable_x64", True)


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
