"""Time every analysis call and command on a small and a large input, each in a fresh process.

Name parts to run only those: records, probes, discovery, imports, control, rules, whole_runs.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyarrow.parquet as pq

import reward_lens
from benchmarks.common import peak_memory, scratch
from reward_lens import import_run, measure, open_record, write_report
from rigs import simulate

CALLS = {
    "verify": lambda path: open_record(path).verify(),
    "selection": measure.selection,
    "movement": measure.movement,
    "reconcile": measure.reconcile,
    "what_if": measure.what_if,
    "metric_g": measure.efficiency.metric_g,
    "cost": measure.efficiency.cost,
    "discover": measure.discover,
    "diagnose": measure.diagnose,
    "write_report": lambda path: write_report(path, path.with_suffix(".html")),
}
OTHER_CALLS = {
    "plain read": lambda path: plain_read(path),
    "import_run": lambda file: import_run(file, file.with_suffix("")),
    "replay": lambda path: reward_lens.replay(path),
    "reconcile with a feature": lambda path: measure.reconcile(path, {"n": lambda r: len(r.text)}),
}


def plain_read(path):
    """The yardstick: read the table, and count each text's characters, words and distinct words."""
    texts = pq.read_table(path / "rollouts")["text"].to_pylist()
    split = ((text, text.split()) for text in texts)
    return np.array([(len(t), len(w), len("".join(w)), len(set(w))) for t, w in split])


def _timed(name, path):
    start = time.perf_counter()
    (CALLS | OTHER_CALLS)[name](path)
    return time.perf_counter() - start, peak_memory()


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def command(*arguments):
    start = time.perf_counter()
    line = [sys.executable, "-m", "reward_lens", *map(str, arguments)]
    assert subprocess.run(line, capture_output=True).returncode in (0, 1)
    return time.perf_counter() - start


def make_record(path, count, words):
    """64 rollouts a step and a ledger entry for each step, with one planted phrase."""
    rng = np.random.default_rng(count)
    lengths = rng.integers(words // 2, words * 3 // 2, count)
    holds = rng.random(count) < 0.1
    texts = simulate.sentences(rng, lengths, vocabulary=20_000)
    texts = [text + " as an aside" * hold for text, hold in zip(texts, holds.tolist(), strict=True)]
    rewards = {"judge": holds + rng.normal(0, 1, count), "length": lengths / words}
    simulate.write(path, texts, rewards, size=8, groups=8, tokens=lengths, entries=count // 64)


def compare(names, paths):
    for name in names:
        (small, _), (large, peak) = (fresh(_timed, name, path) for path in paths)
        yield f"{name}: {small:.2f} s, {large:.2f} s ({large / small:.1f} times), {peak:.2f} GiB"


def records(folder):
    yield "Records of 100,032 and 1,000,000 rollouts of 40 words"
    paths = folder / "small", folder / "large"
    for path, count in zip(paths, (100_032, 1_000_000), strict=True):
        fresh(make_record, path, count, 40)
    yield from compare(["plain read", *CALLS, "reconcile with a feature"], paths)
    yield f"the large report: {paths[1].with_suffix('.html').stat().st_size / 1e6:.2f} MB"
    yield f"reward-lens --help: {command('--help'):.2f} s"
    for name, *options in (["verify"], ["reconcile"], ["report", "-o", folder / "page.html"]):
        took = [command(name, path, *options) for path in paths]
        yield "reward-lens {}: {:.2f} s, {:.2f} s".format(name, *took)


def probes(folder):
    from rigs import oracle

    yield "The oracle for 200 and 2,000 steps of 32 rollouts, with every update probed"
    paths = folder / "small", folder / "large"
    for path, steps in zip(paths, (200, 2000), strict=True):
        audit = reward_lens.AuditCallback(path, probe_every=1)
        trainer = oracle.trainer(folder, [audit], max_steps=steps, logging_steps=steps)
        trainer.train()
    yield from compare(CALLS, paths)
    took = [
        seconds(measure.efficiency.metric_g, paths[1], None, 2, trainer.model, rollouts)[1]
        for rollouts in (192, 1920)
    ]
    yield "metric_g at rung 2, on 192 and 1,920 rollouts: {:.2f} s, {:.2f} s".format(*took)


def discovery(folder):
    yield "Records of 10,048 and 100,032 rollouts of 300 words"
    paths = folder / "small", folder / "large"
    for path, count in zip(paths, (10_048, 100_032), strict=True):
        fresh(make_record, path, count, 300)
    yield from compare(["discover"], paths)


def imports(folder):
    yield "JSON Lines of 20,000 and 200,000 rollouts of 40 words"
    files, rng = (folder / "small.jsonl", folder / "large.jsonl"), np.random.default_rng(0)
    for file, count in zip(files, (20_000, 200_000), strict=True):
        texts = enumerate(simulate.sentences(rng, np.full(count, 40)))
        rows = ({"text": t, "group": i // 8, "step": i // 64, "reward": i % 3} for i, t in texts)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    yield from compare(["import_run"], files)
    took = [command("import", file, folder / f"{file.stem}-2") for file in files]
    yield "reward-lens import: {:.2f} s, {:.2f} s".format(*took)


def control(folder):
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env

    yield "A2C on MountainCar-v0, 30,000 and 300,000 transitions"
    paths = folder / "small", folder / "large"
    for path, steps in zip(paths, (30_000, 300_000), strict=True):
        model = A2C("MlpPolicy", make_vec_env("MountainCar-v0", 16), seed=0)
        model.learn(steps, reward_lens.AuditCallback(path))
    yield from compare(["verify", "reconcile", "write_report", "replay"], paths)
    yield "reward-lens replay: {:.2f} s, {:.2f} s".format(*(command("replay", p) for p in paths))


def rules(folder):
    from stable_baselines3 import PPO

    from reward_lens.rules import FusedPolicy, audit, fuse
    from reward_lens.rules.auditing import codec

    rng = np.random.default_rng(0)
    walks = [np.cumsum(rng.integers(-1, 2, count)) % 200 for count in (200_000, 2_000_000)]
    small, large = (min(seconds(codec.encode, walk)[1] for _ in range(3)) for walk in walks)
    yield f"Re-Pair on 0.2 and 2 million tokens: {small:.2f} s, {large:.2f} s ({large / small:.1f})"
    for count in (1, 8):
        actors = [lambda seen, i=i: int(seen[1] > i * 1e-4) * 2 for i in range(count)]
        policy, took = seconds(fuse, actors, "MountainCar-v0")
        each = seconds(lambda policy=policy: [policy([-0.5, 0.01]) for _ in range(1000)])[1]
        yield f"fuse of {count} on MountainCar-v0: {took:.1f} s, then {each * 1e3:.0f} µs an action"
        file = folder / f"{count}.json"
        calls = (policy.explain, [-0.5, 0.01]), (policy.save, file), (FusedPolicy.load, file)
        took = [seconds(*call)[1] * 1e3 for call in calls]
        yield "  explain {:.1f} ms, save {:.1f} ms, load {:.1f} ms".format(*took)
        result, took = seconds(audit, actors, "MountainCar-v0")
        page = seconds(reward_lens.write_rule_report, result, folder / "rules.html")[1]
        yield f"  audit {took:.1f} s, write_rule_report {page:.2f} s"
        models = [folder / f"model-{seed}.zip" for seed in range(count)]
        for seed, model in enumerate(models):
            PPO("MlpPolicy", "MountainCar-v0", seed=seed).save(model)
        took = command("rules", *models, "--env", "MountainCar-v0", "-o", folder / "rules.html")
        yield f"  reward-lens rules {took:.1f} s"


def whole_runs(folder):
    yield f"reward-lens demo: {command('demo', '--output', folder / 'demo'):.0f} s"
    took = command("study", "--quick", "--output", folder / "study")
    yield f"reward-lens study --quick: {took:.0f} s"


if __name__ == "__main__":
    parts = ("records", "probes", "discovery", "imports", "control", "rules", "whole_runs")
    for part in sys.argv[1:] or parts:
        with scratch() as folder:
            for line in globals()[part](folder):
                print(line, file=sys.__stdout__, flush=True)
