import concurrent.futures
import multiprocessing

import pytest


@pytest.fixture(scope="module")
def worker():
    """A process away from Triton's interpreter, whose driver a test may replace."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield pool
