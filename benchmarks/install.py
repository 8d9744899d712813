"""Install into empty environments, from a wheel and from a git URL, and run the demo elsewhere."""

import os
import re
import subprocess
import sys
import time
import venv
from pathlib import Path

from benchmarks.common import scratch

CHECKOUT = Path(__file__).parent.parent


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(command, check=True, **options).stdout


def demo(folder, source):
    venv.create(folder, with_pip=True)
    start = time.perf_counter()
    requirement = f"reward-lens-audit[trl] @ {source}"
    run("bin/pip", "install", "-c", CHECKOUT / "constraints.txt", requirement, folder=folder)
    installed = time.perf_counter()
    output = run("bin/reward-lens", "demo", folder=folder)
    assert re.search('`judge` pays .* that say "certainly"', output), output
    assert (folder / "runs" / "demo" / "_audit.html").stat().st_size
    return f"installs in {installed - start:.0f} s, demo in {time.perf_counter() - installed:.0f} s"


if __name__ == "__main__":
    with scratch() as folder:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT, folder=folder)
        (wheel,) = folder.glob("*.whl")
        sources = {"wheel": wheel.as_uri(), "git": f"git+{CHECKOUT.as_uri()}"}
        lines = [f"{name}: {demo(folder / name, source)}" for name, source in sources.items()]
    print(*lines, sep="\n")
