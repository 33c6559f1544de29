import gc
import signal

import pytest

from residency.devices.cuda import CudaDevice
from residency.devices.cuda_managed import CudaManaged
from residency.devices.discovery import find_gpu
from residency.devices.simulated import SimulatedDevice
from residency.runtime.device_context import DeviceContext
from tests.clusters import TRIO, client  # noqa: F401
from tests.commands import command, folder, way  # noqa: F401
from tests.compilers import all_sources_checked
from tests.helpers import RELAYED, TINY
from tests.stand_ins import cuda, rig  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    about = "run the tests that use managed memory, which can hang a GPU that others use too"
    parser.addoption("--managed-memory", action="store_true", help=about)


@pytest.fixture(autouse=True, scope="session")
def _no_managed_memory_unasked(request):
    def refuse(self, size):
        pytest.fail("Only a test with the mark `managed` may allocate managed memory.")

    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--managed-memory"):
            patch.setattr(CudaManaged, "allocate", refuse)
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _all_generated_source_compiles():
    with all_sources_checked():
        yield


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "client" not in item.fixturenames)


def pytest_sessionfinish():
    TRIO.close()


def pytest_collection_finish():
    """Every collection would otherwise go through all the libraries and tests again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if "client" not in item.fixturenames:
        TRIO.close()
    if item.get_closest_marker("managed") and not item.config.getoption("--managed-memory"):
        pytest.skip("uses managed memory: give --managed-memory, on a GPU of your own")
    if item.get_closest_marker("gpu") and isinstance(missing := find_gpu(0), str):
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop(f"needs a GPU: {missing.partition('. ')[0]}")


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The `device` option, for tests that must pass on both devices."""
    return request.param


@pytest.fixture
def hardware(device):
    """A device of the test's own."""
    return SimulatedDevice() if device == "simulated" else CudaDevice(0)


@pytest.fixture(params=[TINY, RELAYED], ids=["staged", "relayed"])
def context(hardware, request):
    """A `device` option whose rings are so small that small arrays wrap them many times."""
    return DeviceContext(hardware, request.param)


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def chunked(request):
    """Options that run a pipeline in chunks: on the CPU, and on each device."""
    if request.param == "cpu":
        return {"strategy": "cpu"}
    return {"strategy": "streamed", "device": request.param}


@pytest.fixture
def ctrl_c_raises():
    """A process that a script starts in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
