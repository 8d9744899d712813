"""What each of two ranks trains under DeepSpeed, once for each named case."""

from peft import LoraConfig

from reward_lens import AuditCallback
from reward_lens.probe import layers, zero
from rigs.zero import train
from tests.two_ranks import failing

# As large models are trained: 16 bits, DeepSpeed's own schedule, and a loss with more terms.
USUAL = {
    "bf16": True,
    "activation_checkpointing": True,
    "beta": 0.1,
    "max_steps": 4,
    "warmup_steps": 4,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 6,
    "gradient_accumulation_steps": 2,
    "save_strategy": "no",
}
DORA = {"extra": {"peft_config": LoraConfig(r=2, use_dora=True)}}
CASES = {
    **{f"stage-{stage}": {"stage": stage} for stage in (1, 2, 3)},
    "usual-2": USUAL | {"stage": 2},
    "usual-3": USUAL | DORA | {"stage": 3, "offload": ("optimizer", "param")},
}
# On one rank each: just before a gather, and inside a backward pass.
GATHER, LAYER = (zero, "_room", 1, 20), (layers.Outer, "sketch", 0, 12)


def work(folder):
    for name, case in CASES.items():
        train(folder, f"plain-{name}", **case)
        train(folder, name, audit=AuditCallback(folder / name), **case)
    with failing(*GATHER, times=1), failing(*LAYER, times=1):
        train(folder, "faulty", 3, AuditCallback(folder / "faulty"))
    checkpoint = str(folder / "faulty-out" / "checkpoint-5")
    train(folder, "resumed", 3, AuditCallback(folder / "faulty"), checkpoint)
