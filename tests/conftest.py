import jax
import matplotlib.pyplot as plt
import pytest
from hypothesis import HealthCheck, settings

plt.switch_backend("Agg")
# The tests spend nearly all their time compiling small programs.
jax.config.update("jax_disable_most_optimizations", True)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--posteriordb", help="a clone of posteriordb, for the tests that need one")


def pytest_configure(config):
    # The workers would otherwise each compile the same thousands of one-operation programs.
    jax.config.update(
        "jax_compilation_cache_dir", str(config.cache.mkdir(f"jax-{jax.__version__}"))
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def posteriordb(request):
    return request.config.getoption("--posteriordb") or pytest.skip("needs --posteriordb")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def optimized():
    """Compiles a module's tests as users' programs are, with XLA's rewrites of the arithmetic."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Runs a test in both precisions."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 2e-4


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Thousands of live executables exhaust a process's memory maps."""
    yield
    jax.clear_caches()


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    titles = {"verdicts": "Hard models", "scales": "Maps at any scale"}
    for key, counts in (pair for report in reports for pair in report.user_properties):
        if key in titles:
            terminalreporter.write_line(f"{titles[key]}: {counts}")
    pairs = [value for report in reports for key, value in report.user_properties if key == "pairs"]
    if pairs:
        exact, refused = map(sum, zip(*pairs))
        terminalreporter.write_line(
            f"{len(pairs)} distributions by built-in transforms: {exact} exact, {refused} refused"
        )


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
