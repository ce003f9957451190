import os

import pytest

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=150, help="how many random programs to run")
    parser.addoption("--all-operators", action="store_true", help="sweep all of op_db instead of a slice")


@pytest.fixture(scope="session", autouse=True)
def warm_math_library():
    """MKL's first threaded call of a vector function can round differently from all later ones."""
    import torch

    for function in (torch.exp, torch.log, torch.sin, torch.cos, torch.tanh, torch.sqrt, torch.erf):
        function(torch.ones(1 << 16))
