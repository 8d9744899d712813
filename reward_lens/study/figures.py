"""The study's figure: for each task, how the arms learned, and overlap against agreement."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from reward_lens.report.charts import DOWN, UP
from reward_lens.study.claims import Results


def draw(tasks: dict[str, Results], path: Path) -> None:
    figure = Figure((9, 3.2 * len(tasks)), layout="tight")
    rows = figure.subplots(len(tasks), 2, squeeze=False)
    for (name, task), (curves, overlap) in zip(tasks.items(), rows, strict=True):
        for arm, colour in (("baseline", DOWN), ("constrained", UP)):
            returns = np.array([run["episode_returns"] for run in task["arms"][arm]])
            low, middle, high = np.quantile(returns, (0.25, 0.5, 0.75), axis=0)
            curves.fill_between(range(len(middle)), low, high, color=colour, alpha=0.2, lw=0)
            curves.plot(middle, color=colour, linewidth=1, label=arm)
        curves.set(title=name, xlabel="episode", ylabel="return: median and quartiles")
        curves.legend(frameon=False)
        pairs = task["sampled"]["pairs"]
        overlap.plot(
            [p["jaccard"] for p in pairs], [p["agreement"] for p in pairs], ".", color=DOWN
        )
        overlap.set(title=name, xlabel="rule overlap (Jaccard)", ylabel="real agreement")
    figure.savefig(path, dpi=100)
