"""The operations of aimdo-kernels that are not matrix products."""

import pytest

from aimdo_kernels._check.cases import Size

from .operations import OTHERS, check_odd_call, check_usual_calls
from .settings import SEEDS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value")]  # gguf's

# Each row is a program of its own, so more would show nothing new.
FEW_ROWS = Size(tokens=3, inputs=1024, outputs=3)


@pytest.mark.parametrize("name", OTHERS)
def test_usual_calls_agree_with_the_reference(gpu, name):
    check_usual_calls(gpu, name, FEW_ROWS)


@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize("name", OTHERS)
def test_odd_call_agrees_with_the_reference(gpu, name, seed):
    check_odd_call(gpu, name, seed)
