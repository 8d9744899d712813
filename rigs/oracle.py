"""A real Llama with five tokens, small enough to enumerate while `GRPOTrainer` trains it."""

import copy
import itertools
import math
import types
from unittest import mock

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from reward_lens import AuditCallback, measure
from reward_lens.probe import weights

WORDS = ["<eos>", "a", "bb", "ccc", "dddd"]
PROMPTS = ["a", "bb ccc", "dddd a bb"]
LENGTH = 4
SEQUENCES = [
    (*body, 0)[:LENGTH]
    for n in range(LENGTH + 1)
    for body in itertools.product((1, 2, 3, 4), repeat=n)
]
FEATURES = {
    "a": lambda r: r.token_ids.count(1),
    "bb": lambda r: r.token_ids.count(2),
    "starts_ccc": lambda r: r.token_ids[0] == 3,
}


def likes_a(completion_ids, **_):
    return [float(ids.count(1)) for ids in completion_ids]


def dislikes_bb(completion_ids, **_):
    return [-0.5 * ids.count(2) for ids in completion_ids]


def tokenizer(words=WORDS):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[-1]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": len(WORDS),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    return LlamaForCausalLM(LlamaConfig(**settings | changes))


def trainer(
    folder,
    callbacks=(),
    *,
    model=None,
    rewards=(likes_a, dislikes_bb),
    dataset=None,
    kind=GRPOTrainer,
    extra=None,
    **changes,
):
    """A `GRPOTrainer` on the oracle. `changes` go to its config, and `extra` to the trainer."""
    settings = {
        "output_dir": str(folder),
        "max_steps": 12,
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": LENGTH,
        "lr_scheduler_type": "constant",
        "bf16": False,
        "activation_checkpointing": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": 0,
    } | changes
    if not hasattr(GRPOConfig, "activation_checkpointing"):  # its name in the oldest transformers
        settings["gradient_checkpointing"] = settings.pop("activation_checkpointing")
    model = llama(settings["seed"]) if model is None else model
    if (
        settings.get("beta") and not model.config._name_or_path
    ):  # TRL loads the reference policy from the model's folder
        model.save_pretrained(folder / "reference")
        model.config._name_or_path = str(folder / "reference")
    built = kind(
        model=model,
        reward_funcs=list(rewards),
        args=(RLOOConfig if issubclass(kind, RLOOTrainer) else GRPOConfig)(**settings),
        train_dataset=dataset or Dataset.from_dict({"prompt": PROMPTS * 1000}),
        callbacks=list(callbacks),
        **{"processing_class": tokenizer()} | (extra or {}),
    )
    built.remove_callback(PrinterCallback)
    return built


def unchanged(folder, settings):
    """Train with and without the audit, each time on a new `settings()`, and compare."""
    audit, digests = AuditCallback(probe_every=1, digest_every=1), []
    for callbacks in ([], [audit]):
        options = {"learning_rate": 1e-4} | settings()
        torch.manual_seed(0)
        built = trainer(folder / str(len(callbacks)), callbacks, **options)
        before = weights.digest(built.model.state_dict())
        built.train()
        digests.append(weights.digest(built.model.state_dict()))
    return {
        "identical": digests[0] == digests[1] != before,
        "faults": audit.record.events("fault"),
        "verdict": measure.reconcile(audit.record).verdict,
    }


class HiddenLoss(GRPOTrainer):
    """Adds a loss term that the audit is not told of: a push towards completions with more `a`."""

    def _compute_loss(self, model, inputs):
        loss = super()._compute_loss(model, inputs)
        ids, mask = inputs["completion_ids"], inputs["completion_mask"]
        logps, *_ = self._get_per_token_logps_and_entropies(
            model,
            torch.cat([inputs["prompt_ids"], ids], 1),
            torch.cat([inputs["prompt_mask"], mask], 1),
            ids.shape[1],
        )
        bonus = ((ids == 1) * mask).sum(1, keepdim=True).float()
        return loss - ((bonus - bonus.mean()) * logps * mask).sum() / mask.sum()


class HiddenPull(GRPOTrainer):
    """Adds a steady force that the audit is not told of, straight on the weights."""

    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) + 0.2 * model.lm_head.weight[1].sum()


class HiddenScale(GRPOTrainer):
    """Scales the loss after it has left `compute_loss`."""

    def training_step(self, *args):
        backward = self.accelerator.backward
        with mock.patch.object(self.accelerator, "backward", lambda loss: backward(2 * loss)):
            return super().training_step(*args)


class History(TrainerCallback):
    """The weights and Adam's second moments after each number of updates, or only `at` some."""

    def __init__(self, at=None):
        self.weights, self.second_moments, self._at = [], [], at

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        if self._at and state.global_step not in self._at:
            return
        self.weights.append(copy.deepcopy(model.state_dict()))
        moments = [optimizer.state.get(p, {}).get("exp_avg_sq") for p in model.parameters()]
        self.second_moments.append(copy.deepcopy(moments))

    on_step_end = on_train_begin


def place(rollout):
    """Of a row of the rollouts table, among the prompts and the sequences."""
    return PROMPTS.index(rollout["prompt"]), SEQUENCES.index((*rollout["token_ids"],))


def exact_features(ids):
    """Every feature of one sequence, written without the library."""
    words = [WORDS[i] for i in ids if i]
    return {
        "a": ids.count(1),
        "bb": ids.count(2),
        "starts_ccc": ids[0] == 3,
        "response_chars": len(" ".join(words)),
        "response_words": len(words),
        "mean_word_length": np.mean([len(word) for word in words]) if words else math.nan,
        "repetition": 1 - len(set(words)) / len(words) if words else 0,
        "response_tokens": len(ids),
        "truncated": ids[-1] != 0,
        "reward/likes_a": ids.count(1),
        "reward/dislikes_bb": -0.5 * ids.count(2),
    }


NAMES = list(exact_features((0,)))
VALUES = torch.tensor([list(map(float, exact_features(s).values())) for s in SEQUENCES]).double()
_PREFIXES = list(itertools.product((1, 2, 3, 4), repeat=LENGTH - 1))
_PREFIX_OF = torch.tensor(
    [_PREFIXES.index((*(i or 1 for i in s), 1, 1)[: LENGTH - 1]) for s in SEQUENCES]
)
TOKENS = torch.tensor([(*s, 0, 0, 0)[:LENGTH] for s in SEQUENCES])
MASK = torch.tensor([[t < len(s) for t in range(LENGTH)] for s in SEQUENCES])


def _norm_in_float64(self, x):
    return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)


class Exact:
    """The policy in float64, over every sequence and with the prompts equally likely."""

    def __init__(self, temperature=1.0, top_k=0, **changes):
        self.temperature, self.top_k = temperature, top_k
        self.model = llama(**changes).double().eval()
        for module in self.model.modules():
            if type(module).__name__ == "LlamaRMSNorm":  # it would drop to float32
                module.forward = types.MethodType(_norm_in_float64, module)

    def logits(self, weights):
        """Shape (prompts, sequences, positions, tokens)."""
        weights = {name: tensor.double() for name, tensor in weights.items()}
        rows = []
        for prompt in PROMPTS:
            ids = torch.tensor([[*map(WORDS.index, prompt.split()), *p] for p in _PREFIXES])
            output = torch.func.functional_call(self.model, weights, (ids,), {"use_cache": False})
            rows.append(output.logits[_PREFIX_OF, -LENGTH:])
        return torch.stack(rows) / self.temperature

    def kept(self, logits):
        return logits >= logits.topk(self.top_k or len(WORDS)).values[..., -1:]

    def token_log_probabilities(self, logits, kept=None):
        logits = logits if kept is None else logits.masked_fill(~kept, -math.inf)
        tokens = TOKENS.expand(len(PROMPTS), -1, -1)[..., None]
        return logits.log_softmax(-1).gather(-1, tokens)[..., 0].masked_fill(~MASK, 0)

    def means(self, logits, kept=None):
        """z: each feature's mean over the sequences on which it is present."""
        chance = self.token_log_probabilities(logits, kept).sum(-1).exp()
        return (chance @ VALUES.nan_to_num() / (chance @ (~VALUES.isnan()).double())).mean(0)

    def changes(self, history):
        """z(θ_t+1) − z(θ_t) for each update, with the later step's kept tokens held fixed."""
        logits = [self.logits(weights) for weights in history]
        rows = [
            self.means(after, self.kept(after)) - self.means(before, self.kept(after))
            for before, after in itertools.pairwise(logits)
        ]
        return dict(zip(NAMES, torch.stack(rows).numpy().T, strict=True))
