"""The nine terms by float64 enumeration, with the `dapo` loss and AdamW written out afresh."""

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from reward_lens import AuditCallback, open_record
from reward_lens.measure import Analysis
from reward_lens.measure.efficiency.metric import metric_g
from reward_lens.measure.reconcile.forces import measure_forces
from reward_lens.measure.reconcile.terms import TERMS
from rigs import oracle

EVERYTHING_ON = {
    "beta": 0.5,
    "entropy_coef": 0.1,
    "num_iterations": 2,
    "epsilon": 0.002,
    "weight_decay": 0.1,
    "learning_rate": 1e-4,
}


def flat(tensors):
    return torch.cat([tensor.double().flatten() for tensor in tensors])


def leaves(weights):
    return {name: tensor.double().requires_grad_() for name, tensor in weights.items()}


def gradient(value, weights):
    return flat(torch.autograd.grad(value, list(weights.values()), retain_graph=True))


def exact_totals(record, history, settings=EVERYTHING_ON):
    """Each term's total for each feature, in the order of `oracle.NAMES`."""
    exact = oracle.Exact()
    run = Analysis(record, oracle.FEATURES).run
    assert run.names == oracle.NAMES
    # The window's G and C define the prediction. Everything that responds to it is enumerated.
    forces = measure_forces(run, run.probes)
    rollouts = record.rollouts.to_pydict()
    reference = exact.token_log_probabilities(exact.logits(history.weights[0]))
    totals = {name: np.zeros(len(run.names)) for name in TERMS}
    for probe, inverse, predicted in zip(
        forces.probes, forces.inverse, forces.predicted, strict=True
    ):
        rows = np.flatnonzero(np.array(rollouts["step"]) == probe.start)
        prompts = [oracle.PROMPTS.index(rollouts["prompt"][row]) for row in rows]
        sequences = [oracle.SEQUENCES.index(tuple(rollouts["token_ids"][row])) for row in rows]
        batch = (prompts, sequences)
        advantage = torch.tensor(run.advantage[rows])
        directions, rates, metric = _directions(
            exact, history, probe, batch, advantage, reference[batch], settings
        )

        start = leaves(history.weights[probe.start])
        scores = exact.token_log_probabilities(exact.logits(start))[batch].sum(1)
        basis = torch.tensor(forces.basis[rows])
        pull = rates * advantage / oracle.MASK[sequences].sum()
        explained = basis @ torch.tensor(inverse) @ basis.T @ pull
        explained /= len(rows) - len(set(run.groups.index[rows]))
        directions["u_batch"] = metric * gradient(explained @ scores, start)
        directions["u_basis"] = metric * gradient((pull - explained) @ scores, start)

        stop = leaves(history.weights[probe.stop])
        means = exact.means(exact.logits(stop))
        jacobian = torch.stack([gradient(mean, stop) for mean in means])
        for name, direction in directions.items():
            totals[name] += (jacobian @ direction).numpy()
        totals["u_batch"] -= predicted
        moved = means - exact.means(exact.logits(start))
        step = flat(stop.values()) - flat(start.values())
        totals["u_curv"] += (moved - jacobian @ step).detach().numpy()
    return totals


def _directions(exact, history, probe, batch, advantage, reference, settings):
    """Each force's direction over one span, the span's summed η, and its mean P."""
    mask, advantage = oracle.MASK[batch[1]], advantage[:, None]
    epsilon, lr = settings["epsilon"], settings["learning_rate"]
    directions, rates, metric = dict.fromkeys(TERMS[2:7], 0), 0, 0
    for step in range(probe.start, probe.stop):
        weights = leaves(history.weights[step])
        logits = exact.logits(weights)
        logp = exact.token_log_probabilities(logits)[batch]
        if step == probe.start:
            old = logp.detach()
        ratio, gap = (logp - old).exp(), reference - logp
        clipped = torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
        entropy = torch.distributions.Categorical(logits=logits[batch]).entropy()
        objectives = {
            "unclipped": ratio * advantage,
            "clipped": clipped,
            "u_KL": -settings["beta"] * (gap.exp() - gap - 1) * ratio,
            "u_entropy": settings["entropy_coef"] * entropy,
        }
        ascent = {
            k: gradient((v * mask).sum() / mask.sum(), weights) for k, v in objectives.items()
        }
        if step == probe.start:
            plain = ascent["unclipped"]
        whole = ascent["clipped"] + ascent["u_KL"] + ascent["u_entropy"]
        rate = lr * min(1.0, 1 / (whole.norm().item() + 1e-6))
        second = flat(history.second_moments[step + 1]) / (1 - 0.999 ** (step + 1))
        scale = rate / (second.sqrt() + 1e-8)
        change = flat(history.weights[step + 1].values()) - flat(history.weights[step].values())
        directions["u_stale"] += scale * (ascent["unclipped"] - plain)
        directions["u_clip"] += scale * (ascent["clipped"] - ascent["unclipped"])
        directions["u_KL"] += scale * ascent["u_KL"]
        directions["u_entropy"] += scale * ascent["u_entropy"]
        directions["u_momentum"] += change - scale * whole
        rates, metric = rates + rate, metric + scale
    return directions, rates, metric / rates


def _with_probes(record, change, *names):
    """The record with some columns of its probes changed, in memory only."""
    altered = open_record(record.path)
    for name in names:
        cells = altered.probes[name].to_pylist()
        values = [None if cell is None else change(np.array(cell)) for cell in cells]
        column = pa.array(values, altered.probes[name].type)
        altered.probes = altered.probes.set_column(
            record.probes.column_names.index(name), name, column
        )
    return altered


def scrambled(record):
    """Each rollout gets another one's score."""
    return _with_probes(record, np.random.default_rng(0).permutation, "log_ratio", "delta")


def inflated(record):
    """G is ten times too large."""
    return _with_probes(record, lambda kernel: 10 * kernel, "kernel")


def misscored(record):
    """The kernel has 27% of the trainer's gradient, and the rest is booked as noise."""
    run = Analysis(record).run
    forces, lost = measure_forces(run, run.probes), []
    for span, probe in enumerate(forces.probes):
        rows, _, weights = forces.columns(span, probe.kernel.shape[1])
        lost.append(0.73 * probe.kernel @ (weights * run.advantage[rows]))
    altered = _with_probes(record, lambda kernel: 0.27 * kernel, "kernel")
    column = record.probes.column_names.index("along_pass_noise")
    altered.probes = altered.probes.set_column(column, "along_pass_noise", pa.array(lost))
    return altered


def favour(model, token):
    """Train the model a little to write this token, so that it starts with low entropy."""
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ids = torch.tensor([[first, *[token] * 5] for first in range(1, len(oracle.WORDS))])
    for _ in range(10):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def heritabilities(folder, seed, rollouts=2048):
    """Rung 2 and the exact h², for one prompt and with only the last norm's 16 weights trained."""
    model, audit = oracle.llama(seed), AuditCallback(probe_every=0)
    model.requires_grad_(False).model.norm.weight.requires_grad_()
    oracle.trainer(
        folder,
        [audit],
        model=model,
        dataset=Dataset.from_dict({"prompt": oracle.PROMPTS[:1] * rollouts}),
        seed=seed,
        max_steps=1,
        learning_rate=0.0,
        per_device_train_batch_size=rollouts,
    ).train()
    estimated = metric_g(audit.record, oracle.FEATURES, rung=2, model=model, rollouts=rollouts)

    exact, weights = oracle.Exact(), model.state_dict()

    def log_chances(norm):
        logits = exact.logits(weights | {"model.norm.weight": norm})
        return exact.token_log_probabilities(logits)[0].sum(1)

    norm = weights["model.norm.weight"].double()
    scores = torch.autograd.functional.jacobian(log_chances, norm, vectorize=True)
    chance, values = log_chances(norm).exp()[:, None], oracle.VALUES
    centred = values - (chance * values).sum(0)
    jacobian, fisher = (chance * centred).T @ scores, (chance * scores).T @ scores
    explained = (jacobian @ torch.linalg.pinv(fisher) * jacobian).sum(1)
    shares = (explained / (chance * centred**2).sum(0)).tolist()
    always_present = {n: h2 for n, h2 in zip(oracle.NAMES, shares, strict=True) if not np.isnan(h2)}
    return estimated.heritability, always_present
