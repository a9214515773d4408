import gc
import os
from pathlib import Path

import pytest

import steadydet
from steadydet.data.shapes import write_shapes

SHARED_DATA = Path(
    os.environ.get("STEADYDET_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data"
)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        choices=["required", "simulated"],
        help="for tests/gpu: stop if there is no CUDA GPU, or rehearse them on the CPU",
    )


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEADYDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Otherwise each collection walks the millions of objects that imports have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", "gpu"])
def branches(request, monkeypatch):
    """Runs a test twice: as it is, and with the models' code going the way it does on a GPU."""
    if request.param == "gpu":
        from simulated_gpu import take_gpu_branches

        take_gpu_branches(monkeypatch)
    return request.param


@pytest.fixture(scope="session")
def real_data():
    """Returns the folder of a real data set, or skips the test where it is absent."""

    def find(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"the real data set {name} is not in {SHARED_DATA}")
        return SHARED_DATA / name

    return find


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A generated set with train and valid splits. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder / "train", images=14, side=80, seed=0)
    write_shapes(folder / "valid", images=5, side=80, seed=1)
    return folder


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A run that was trained and scored on the same 14 images: enough to see that it learns."""
    import tiny

    run = tmp_path_factory.mktemp("trained") / "run"
    settings = {"val": shapes / "train", "steps": 120, "eval_every": 60, "max_dets": 100}
    settings |= {"workers": 1, "optimizer": {"lr": 4e-3}}
    steadydet.train(**tiny.options(shapes, run, **settings))
    return run
