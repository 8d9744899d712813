"""A pytest plugin. A trainer collects all garbage as it starts, which walks every import too."""

import gc


def pytest_configure(config):
    # Hypothesis cannot see who refers to its generator once they are frozen.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_collection_finish():
    gc.freeze()
