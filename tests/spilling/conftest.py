import pytest


@pytest.fixture(autouse=True)
def _always_large_units(large_units):
    return
