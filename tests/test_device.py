"""On a second device, whose tensors refuse to mix with the CPU's. Installing it is for good."""

import json
import subprocess
import sys
from pathlib import Path


def test_probes_mix_no_devices_and_move_little_between_them(tmp_path):
    command = [sys.executable, "-m", "rigs.traffic", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    sound = {"device": "second", "identical": True, "faults": [], "probes": 4, "verdict": "closed"}
    for case in found.values():
        assert {name: case[name] for name in sound} == sound and 0 < case["share moved"] < 0.1
    assert 0 < found["three layers"]["syncs"] <= found["one layer"]["syncs"] + 1
