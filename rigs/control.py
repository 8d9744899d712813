"""Small real SB3 runs, and exact movement computed from their policies' probabilities."""

import copy

import gymnasium
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback

from reward_lens import AuditCallback, measure

SMALL = {
    PPO: ("CartPole-v1", {"n_steps": 128, "n_epochs": 2}),
    A2C: ("CartPole-v1", {}),
    DQN: ("CartPole-v1", {}),
    SAC: ("Pendulum-v1", {"batch_size": 16, "train_freq": 4, "policy_kwargs": {"net_arch": [16]}}),
    TD3: ("Pendulum-v1", {"batch_size": 16, "train_freq": 4, "policy_kwargs": {"net_arch": [16]}}),
}


def small(algorithm=PPO, env=None, policy="MlpPolicy", **changes):
    name, settings = SMALL[algorithm]
    return algorithm(policy, env or name, **{"seed": 0, "device": "cpu"} | settings | changes)


class Paint(gymnasium.ObservationWrapper):
    """CartPole's state as an image, or as an image beside the numbers."""

    def __init__(self, env, with_numbers=False):
        super().__init__(env)
        self.with_numbers = with_numbers
        image = gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)
        both = gymnasium.spaces.Dict({"image": image, "state": env.observation_space})
        self.observation_space = both if with_numbers else image

    def observation(self, state):
        image = np.resize(np.clip(state * 60 + 128, 0, 255), (36, 36, 1)).astype(np.uint8)
        return {"image": image, "state": state} if self.with_numbers else image


class Buffers(BaseCallback):
    """The weights that sampled each rollout buffer, and its states."""

    def __init__(self):
        super().__init__()
        self.weights, self.states = [], []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.weights.append(copy.deepcopy(self.model.policy.state_dict()))
        self.states.append(torch.tensor(buffer.swap_and_flatten(buffer.observations)))

    def exact_changes(self, record, spans):
        """The change in each action's probability over each span, on the states that end it."""
        rows = record.transitions
        batch_at = dict(zip(rows["step"].to_pylist(), rows["batch"].to_pylist(), strict=True))
        policy = self.model.policy

        def chances(batch, states):
            policy.load_state_dict(self.weights[batch])
            return policy.get_distribution(states).distribution.probs.mean(0).detach().numpy()

        ends = [(batch_at[span.start], batch_at[span.stop]) for span in spans]
        return np.array([chances(b, self.states[b]) - chances(a, self.states[b]) for a, b in ends])


def compare(folder, seed, algorithm, every, steps, settings):
    """Whether each span's interval and the total's hold the exact change, and the budget."""
    audit, buffers = AuditCallback(folder / "audit", probe_every=every), Buffers()
    small(algorithm, seed=seed, **settings).learn(steps, [audit, buffers])
    result = measure.reconcile(audit.record)
    moved = result.movement["action=0"]
    exact = buffers.exact_changes(audit.record, moved.spans)[:, 0]
    spans = [s.change.low <= e <= s.change.high for s, e in zip(moved.spans, exact, strict=True)]
    covered = moved.total.low <= exact.sum() <= moved.total.high
    return spans, covered if moved.route == "paired" else None, result["action=0"].to_dict()
