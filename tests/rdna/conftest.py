import os
from importlib.util import find_spec

import pytest

from .settings import SEEDS, TARGETS

# They need Triton's compiler, and no back end changes what they show.
if os.environ["AIMDO_BACKEND"] != "sim" or os.getenv("TRITON_INTERPRET") or not find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]
elif not SEEDS:
    collect_ignore = ["test_edge_cases.py"]

SECOND_RUN = "-global-reversed"


@pytest.fixture(scope="session")
def triton_cache(tmp_path_factory):
    return os.getenv("TRITON_CACHE_DIR") or str(tmp_path_factory.mktemp("triton"))


@pytest.fixture(params=TARGETS + [name + SECOND_RUN for name in TARGETS if SEEDS])
def gpu(request, triton_cache, monkeypatch):
    from .gpu import Gpu
    from .patches import computing_on

    name, is_second, _ = request.param.partition(SECOND_RUN)
    monkeypatch.setenv("TRITON_CACHE_DIR", triton_cache)
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0" if is_second else "1")
    with computing_on(Gpu(name, reversed if is_second else iter)) as gpu:
        yield gpu
