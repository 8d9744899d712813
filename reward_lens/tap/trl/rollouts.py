"""Turn one of TRL's generations into rows of the rollouts table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from reward_lens.probe.language import Completion
from reward_lens.record.schema import REWARD, WEIGHT
from reward_lens.recorder.language.messages import word_columns
from reward_lens.tap.trl.settings import reward_names

Store = Callable[..., None]  # takes what `RolloutRows.joined` gives


@dataclass
class Generation:
    """What passes the trainer's seams while it samples and scores one batch."""

    prompt_ids: list[list[int]] = field(default_factory=list)
    model_masks: list[list[int]] | None = None
    inputs: list[dict[str, Any]] = field(default_factory=list)
    prompts: list[Any] = field(default_factory=list)
    completions: list[Any] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)
    rewards: Any = None
    passes: list[Any] = field(default_factory=list)  # log-probabilities come first in each
    candidates: Any = None  # vLLM's, for each token
    can_be_probed: bool = False
    first_row: int = 0

    def scored(
        self,
        rewards: Any,
        /,
        inputs: Any,
        prompts: Any,
        completions: Any,
        completion_ids_list: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        """With the result of `_calculate_rewards`, and then its arguments."""
        self.inputs, self.prompts, self.completions = inputs, prompts, completions
        self.token_ids, self.rewards = completion_ids_list, rewards

    def returned(self, output: dict[str, Any]) -> None:
        """With the batch that the trainer made of it."""
        padded = output["completion_ids"].tolist()
        pairs = zip(self.token_ids, padded, strict=False)
        differ = (list(ids[: len(row)]) != row[: len(ids)] for ids, row in pairs)
        if len(padded) != len(self.token_ids) or any(differ):
            raise ValueError("the trainer's batch is not the one that it last scored")
        if not self.prompt_ids:  # it sampled in a way of its own
            rows = output["prompt_ids"].tolist(), output["prompt_mask"].tolist()
            self.prompt_ids = list(map(list, map(compress, *rows, strict=True)))
            if (masks := output.get("tool_mask")) is not None:
                pairs = zip(self.token_ids, masks.tolist(), strict=True)
                self.model_masks = [mask[: len(ids)] for ids, mask in pairs]
        self.candidates = output.get("sampling_mask")
        has_images = "images" in output or "pixel_values" in output
        self.can_be_probed = not has_images and output["advantages"].ndim == 1

    @property
    def masks(self) -> list[Any]:
        """Which tokens the model wrote. None stands for all."""
        return self.model_masks or [None] * len(self.token_ids)

    def completed(self) -> list[Completion]:
        kept = [None] * len(self.token_ids) if self.candidates is None else self.candidates
        return list(map(Completion, self.prompt_ids, self.token_ids, self.masks, kept, strict=True))


class RolloutRows:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        ends = getattr(trainer, "eos_token_ids", [self._tokenizer.eos_token_id])
        self._ends = {*ends, self._tokenizer.pad_token_id}

    def columns(self, seen: Generation, output: dict[str, Any], rank: int) -> dict[str, list[Any]]:
        """This rank's rollouts. The rewards are every rank's, and all else is its own."""
        count, mask, advantages = (
            len(seen.token_ids),
            output["completion_mask"],
            output["advantages"],
        )
        if advantages.ndim > 1:  # one for each token
            trained = mask * output.get("tool_mask", 1)
            advantages = (advantages * trained).sum(1) / trained.sum(1).clamp(min=1)
        rewards = seen.rewards[rank * count :][:count]
        names, scores = reward_names(self.trainer), rewards.T.tolist()
        weights = self.trainer.reward_weights.tolist()
        if len(names) > len(scores):  # RLOO takes its KL penalty off the reward
            (policy, *_), (reference, *_) = seen.passes[-2:]
            penalty = ((reference - policy) * mask).sum(1)
            scores.append(penalty.masked_fill(rewards.isnan().all(1), math.nan).tolist())
            weights.append(self.trainer.beta)
        return (
            self.words(seen)
            | {"masked": [not any(row) for row in mask.tolist()], "advantage": advantages.tolist()}
            | reward_columns(names, scores, weights)
        )

    def joined(
        self, pieces: Sequence[Any]
    ) -> tuple[dict[str, Any], np.ndarray, dict[str, list[str]]]:
        """The ranks' `columns` as the recorder takes them. A group may straddle two ranks."""
        columns = {name: [cell for piece in pieces for cell in piece[name]] for name in pieces[0]}
        # The ids hold more than the text does: a chat template's words, and what tools returned.
        spelled = {"prompt_token_ids": columns["spelled_prompt"], "token_ids": columns["spelled"]}
        size = getattr(self.trainer, "num_generations", self.trainer.args.num_generations)
        return columns, np.arange(len(columns["text"])) // size, spelled

    def words(self, seen: Generation) -> dict[str, list[Any]]:
        """The columns of text, tokens and data."""
        decoded: dict[tuple[int, ...], str] = {}

        def decode(rows: list[list[int]]) -> list[str]:
            keys = [tuple(ids or ()) for ids in rows]
            if new := list(dict.fromkeys(key for key in keys if key not in decoded)):
                texts = self._tokenizer.batch_decode(
                    [list(key) for key in new], skip_special_tokens=True
                )
                decoded.update(zip(new, texts, strict=True))
            return [decoded[key] for key in keys]

        written = [
            ids if mask is None else list(compress(ids, mask))
            for ids, mask in zip(seen.token_ids, seen.masks, strict=True)
        ]
        is_chat = not isinstance(seen.completions[0], str)
        data = [{name: row[name] for name in row if name != "prompt"} for row in seen.inputs]
        return word_columns(seen.prompts, seen.completions, data) | {
            "prompt_token_ids": seen.prompt_ids,
            "text": decode(written) if is_chat or seen.model_masks else seen.completions,
            "token_ids": seen.token_ids,
            "spelled_prompt": decode(seen.prompt_ids),
            "spelled": decode(seen.token_ids) if is_chat else seen.completions,
            "model_mask": [mask and [bool(flag) for flag in mask] for mask in seen.masks],
            "tokens": [len(ids) for ids in written],
            "truncated": [bool(ids) and ids[-1] not in self._ends for ids in seen.token_ids],
        }


def reward_columns(
    names: Sequence[str], scores: Sequence[list[float]], weights: Sequence[float]
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for name, column, weight in zip(names, scores, weights, strict=True):
        columns |= {REWARD + name: column, WEIGHT + name: [weight] * len(column)}
    return columns
