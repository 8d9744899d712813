"""A pytest plugin. A trainer collects all garbage as it starts, which walks every import too."""

import gc


def pytest_collection_finish():
    gc.freeze()
