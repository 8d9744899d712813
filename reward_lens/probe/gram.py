"""The Gram matrix of recorded rollouts' scores under a model that the ledger vouches for."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from reward_lens.errors import InputError
from reward_lens.probe import language, weights
from reward_lens.probe.sheet import Sheet
from reward_lens.probe.sketch import Sketch, sketch_size
from reward_lens.record import Record


def step_of(model: nn.Module, record: Record) -> int:
    """The first step at which the run had this model's weights."""
    if "parameters" not in record.config:
        raise InputError("This record has no weight digests, so it supports only rung 0.")
    trained = _trained(model, record.config)
    digest = weights.digest(trained)
    events = (core for kind in ("start", "weights", "end") for core in record.events(kind))
    steps = [core["step"] for core in events if core["weights"] == digest]
    for update in record.updates.select(["step", "weights_before", "weights_after"]).to_pylist():
        steps += [update["step"] - 1] if update["weights_before"] == digest else []
        steps += [update["step"]] if update["weights_after"] == digest else []
    frozen = weights.digest(weights.others(model, trained))
    if not steps or frozen != record.config["frozen_weights"]:
        raise InputError(
            f"The model's {'frozen ' if steps else ''}weights match no digest in the ledger. Load "
            "this run's first, last or checkpointed weights, in the type that they were trained in "
            f"({', '.join(record.config['weight_types'])})."
        )
    return min(steps)


def score_gram(
    model: nn.Module, config: Mapping[str, Any], rows: pa.Table, bounds: np.ndarray
) -> np.ndarray:
    """K = S Sᵀ, with the scores centred within the groups that `bounds` delimit.

    Many parameters are sketched. Any direction on the sketch is a real direction, so the bound
    that it gives is still a lower bound.
    """
    columns = (rows[name].to_pylist() for name in ("prompt_token_ids", "token_ids", "model_mask"))
    completions = list(map(language.Completion, *columns, strict=True))
    parameters, sampler = _trained(model, config), language.Sampler(model, config["sampling"])
    # Four times as dense as a probe's, which must be cheap enough for every step.
    size = sketch_size(4 * sum(p.numel() for p in model.parameters()), rows.num_rows // 2)
    sketch = Sketch(parameters, size, seed=0, keeps_tables=True)
    scorer, sheet = language.Scorer(model, parameters), Sheet(rows.num_rows, [sketch])
    for chunk in scorer.chunks(completions, np.arange(rows.num_rows)):
        sheet.put(chunk, scorer.score([completions[i] for i in chunk], sampler, [sketch]))
    scores = sheet.scores(sketch)
    for start, stop in pairwise(bounds):
        scores[start:stop] -= scores[start:stop].mean(0)
    scores *= sketch.weight.sqrt()
    # Summed in float64 block by block, so that rounding stays below the smallest damping.
    blocks = [(block @ block.T).double() for block in scores.split(2**16, 1)]
    return torch.stack(blocks).sum(0).cpu().numpy()


def _trained(model: nn.Module, config: Mapping[str, Any]) -> weights.Tensors:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Load it first, with from_pretrained.")
    parameters = dict(model.named_parameters())
    if missing := [name for name in config["parameters"] if name not in parameters]:
        raise InputError(f"The model has no parameter {missing[0]}. Pass the model of this run.")
    return {name: parameters[name] for name in config["parameters"]}
