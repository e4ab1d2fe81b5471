import contextlib
import itertools

import jax
import pytest

jax.config.update("jax_enable_x64", True)

TESTS_BETWEEN_RELEASES = 100
_tests_run = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow tests")


def pytest_configure(config):
    """Most of the time goes to compiling, so all workers and later runs share what is compiled."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def release_programs(pytestconfig):
    """Each compiled program maps memory, and a thorough run would pass Linux's limit on maps."""
    yield
    if pytestconfig.getoption("--thorough") and next(_tests_run) % TESTS_BETWEEN_RELEASES == 0:
        jax.clear_caches()


@pytest.fixture
def compilations():
    """Gives a context manager, whose list gets the name of each program that is compiled in it."""

    @contextlib.contextmanager
    def watch():
        found = []

        def note(event, duration, **details):
            if event.endswith("jaxpr_to_mlir_module_duration"):
                found.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            yield found
        finally:
            jax.monitoring.unregister_event_duration_listener(note)

    return watch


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


@pytest.fixture
def usual_promotion():
    """For a test whose own JAX code, or optax's, breaks the strict settings of one run in CI."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
