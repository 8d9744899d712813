"""Run as a program: train on the second device, and print what probes add to its traffic."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from reward_lens import AuditCallback, measure
from reward_lens.probe import sketch, weights
from reward_lens.recorder.language import recorder
from reward_lens.tap.trl import costs
from rigs import device, oracle

STEPS = 5
SETTINGS = {"use_cpu": False, "dataloader_pin_memory": False, "activation_checkpointing": True}
SETTINGS |= {"max_steps": STEPS, "per_device_train_batch_size": 8, "learning_rate": 1e-4}
CASES = {
    "one layer": ({}, {}),
    "three layers": ({"num_hidden_layers": 3, "tie_word_embeddings": True}, {}),
    "every term": ({}, {"beta": 0.1, "entropy_coef": 0.1, "top_k": 4}),
}


def by_words(completion_ids, **_):
    """Groups seldom tie under it, so every update moves the weights."""
    return [float(sum(ids)) for ids in completion_ids]


def measured(folder, shape, settings):
    added, digests = Counter(), set()
    for every, sign in ((0, -1), ("auto", 1)):
        model = oracle.llama(hidden_size=64, intermediate_size=256, **shape)
        audit = AuditCallback(probe_every=every, digest_every=0)
        trainer = oracle.trainer(
            folder / str(every), [audit], model=model, rewards=[by_words], **SETTINGS | settings
        )
        device.TRAFFIC.clear()
        trainer.train()
        added.update({name: sign * count / STEPS for name, count in device.TRAFFIC.items()})
        digests.add(weights.digest(weights.trainable(model)))
    return {
        "device": model.device.type,
        "identical": len(digests) == 1,
        "faults": audit.record.events("fault"),
        "probes": len(audit.record.probes),
        "verdict": measure.reconcile(audit.record, oracle.FEATURES).verdict,
        "syncs": added["syncs"],
        "share moved": added["bytes"] / weights.size(weights.trainable(model)),
    }


if __name__ == "__main__":
    device.install()
    # Planned and sketched as a large model is.
    sketch.FEWEST, costs.TINY = 2**13, 0
    with (
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(recorder, "Watch", lambda *_: None),
    ):
        found = {name: measured(Path(sys.argv[1]) / name, *case) for name, case in CASES.items()}
    print(json.dumps(found, indent=1))
