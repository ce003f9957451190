import gc
import os

import pytest
import torch
from fresh import warm_math_library

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=50, help="how many random programs to run")
    parser.addoption("--all-operators", action="store_true", help="sweep all of op_db instead of a slice")
    parser.addoption("--full-size", action="store_true", help="also train the full-size models")
    parser.addoption("--require-pool", action="store_true", help="fail if the native pool is unavailable")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full_size") and not config.getoption("full_size"):
            item.add_marker(pytest.mark.skip(reason="needs --full-size"))


@pytest.fixture(scope="session", autouse=True)
def _prepare_process():
    warm_math_library()
    torch._C._set_cudnn_deterministic(True)  # importing the operator samples locks the public flag
    gc.freeze()  # paging searches the heap for tensors, and collecting the tests has filled it
