"""Fused kernels and quantised weights, under which a careless extra pass changes the run."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from reward_lens import AuditCallback, measure
from reward_lens.probe import weights
from rigs import control, oracle

UNHARMED = {"identical": True, "faults": [], "verdict": "closed"}


class Overwriting(torch.autograd.Function):
    """tanh, with a backward pass that writes over what it saved, where autograd cannot see."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x.tanh()

    @staticmethod
    def backward(ctx, slope):
        (x,) = ctx.saved_tensors
        return slope * x.data.cosh_().pow_(-2)


class Fused(nn.Module):
    forward = staticmethod(Overwriting.apply)


@pytest.mark.skipif(sys.platform != "linux", reason="Liger is built for Linux")
def test_ligers_real_kernel_trains_the_same_weights(tmp_path):
    command = [sys.executable, "-m", "tests.liger", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout.splitlines()[-1])
    assert len(found) == 4 and found == dict.fromkeys(found, UNHARMED)


def test_a_kernel_patched_in_by_hand_trains_the_same_weights(tmp_path):
    def settings():
        model = oracle.llama(attention_dropout=0.2)
        model.model.layers[0].mlp.act_fn = Fused()
        return {"model": model, "beta": 0.1, "entropy_coef": 0.05, "num_iterations": 2}

    assert oracle.unchanged(tmp_path, settings) == UNHARMED


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_qlora_trains_the_same_weights_and_keeps_its_frozen_ones(tmp_path, beta, checkpointing):
    oracle.llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "float")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )

    modes = set()

    def settings():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=nf4)
        layer = model.model.layers[0].mlp.up_proj
        layer.register_forward_pre_hook(lambda module, _: modes.add(module.training))
        return {
            "model": model,
            "extra": {"peft_config": LoraConfig(r=2, target_modules="all-linear")},
            "beta": beta,
            "activation_checkpointing": checkpointing,
            "learning_rate": 1e-3,
            "max_steps": 8,
        }

    assert oracle.unchanged(tmp_path, settings) == UNHARMED
    assert modes == {True}  # eval mode repacks the weights, but only on some processors


class Stateful(BaseFeaturesExtractor):
    """Any extra forward pass would move its statistics and its random draws."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, observations):
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return self.layers(observations + 0.01 * noise * self.training)


@pytest.mark.parametrize(
    "network", [{"activation_fn": Fused}, {"features_extractor_class": Stateful}], ids=str
)
def test_ppo_trains_the_same_weights_whatever_its_layers_do(tmp_path, network):
    audit, digests = AuditCallback(tmp_path / "audit", probe_every=1), []
    for callback in (None, audit):
        model = control.small(policy_kwargs=network, ent_coef=0.01).learn(768, callback)
        digests.append(weights.digest(model.policy.state_dict()))
    assert digests[0] == digests[1] and not audit.record.events("fault")
    if "activation_fn" in network:
        assert measure.reconcile(audit.record).verdict == "closed"
