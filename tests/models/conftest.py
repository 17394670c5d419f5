import pytest


@pytest.fixture(autouse=True)
def _ports_keep_their_own_kernels(real_metal):
    pass
