import gc
import os

# The models here are tiny, and the tests run in parallel.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    # Hypothesis cannot see who refers to its generator once they are frozen.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_collection_finish():
    gc.freeze()  # a trainer collects all garbage as it starts, which would walk every import


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Train the oracle with the audit attached, and return the record.

    Live discovery takes as long as so small a model's training, so it runs only with `finds`.
    """
    from reward_lens import AuditCallback
    from reward_lens.recorder.language import examiner
    from rigs import oracle

    def run(*callbacks, folder="run", audit=None, finds=False, **settings):
        audit = audit or AuditCallback(probe_every=1)
        with monkeypatch.context() as patches:
            patches.setattr(examiner, "MOST_FINDINGS", examiner.MOST_FINDINGS * finds)
            oracle.trainer(tmp_path / folder, [audit, *callbacks], **settings).train()
        return audit.record

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process. Returns its exit status, output and error output."""
    from reward_lens.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["reward-lens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
