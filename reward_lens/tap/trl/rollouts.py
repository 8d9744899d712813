"""Turn one of TRL's generations into rows of the rollouts table."""

import math
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from reward_lens.probe.language import Completion
from reward_lens.record.schema import REWARD, WEIGHT
from reward_lens.recorder.language.messages import word_columns
from reward_lens.tap.trl.settings import reward_names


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
    log_probabilities: list[Any] = field(default_factory=list)
    candidates: Any = None  # vLLM's, for each token
    has_images: bool = False
    first_row: int = 0

    def completed(self) -> list[Completion]:
        if self.has_images:
            raise ValueError("prompts with images cannot be probed")
        masks: list[Any] = self.model_masks or [None] * len(self.token_ids)
        kept = [None] * len(masks) if self.candidates is None else self.candidates
        return list(map(Completion, self.prompt_ids, self.token_ids, masks, kept, strict=True))


class RolloutRows:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.names = reward_names(trainer)
        self._tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self._ends = {*trainer.eos_token_ids, self._tokenizer.pad_token_id}

    def columns(self, seen: Generation, output: dict[str, Any], rank: int) -> dict[str, list[Any]]:
        """This rank's rollouts. The rewards are every rank's, and all else is its own."""
        count = len(seen.token_ids)
        if output["advantages"].shape != (count,):
            raise ValueError("the trainer does not give each rollout one advantage")
        masks: list[Any] = seen.model_masks or [None] * count
        written = [
            ids if mask is None else list(compress(ids, mask))
            for ids, mask in zip(seen.token_ids, masks, strict=True)
        ]
        columns = {
            **self._words(seen, written),
            "model_mask": [mask and [bool(flag) for flag in mask] for mask in masks],
            "tokens": [len(ids) for ids in written],
            "truncated": [bool(ids) and ids[-1] not in self._ends for ids in seen.token_ids],
            "masked": [not any(mask) for mask in output["completion_mask"].tolist()],
            "advantage": output["advantages"].tolist(),
        }
        rewards, weights = (
            seen.rewards[rank * count :][:count],
            self.trainer.reward_weights.tolist(),
        )
        scores = rewards.T.tolist()
        if len(self.names) > len(scores):  # RLOO takes its KL penalty off the reward
            policy, reference = seen.log_probabilities[-2:]
            penalty = ((reference - policy) * output["completion_mask"]).sum(1)
            scores.append(penalty.masked_fill(rewards.isnan().all(1), math.nan).tolist())
            weights.append(self.trainer.beta)
        for name, column, weight in zip(self.names, scores, weights, strict=True):
            columns[REWARD + name] = column
            columns[WEIGHT + name] = [weight] * count
        return columns

    def joined(self, pieces: list[Any]) -> tuple[dict[str, Any], np.ndarray, dict[str, list[str]]]:
        """The ranks' `columns` as the recorder takes them. A group may straddle two ranks."""
        columns = {name: [cell for piece in pieces for cell in piece[name]] for name in pieces[0]}
        # The ids hold more than the text does: a chat template's words, and what tools returned.
        spelled = {"prompt_token_ids": columns["spelled_prompt"], "token_ids": columns["spelled"]}
        return columns, np.arange(len(columns["text"])) // self.trainer.num_generations, spelled

    def _words(self, seen: Generation, written: list[list[int]]) -> dict[str, list[Any]]:
        decoded: dict[tuple[int, ...], str] = {}

        def decode(rows: list[list[int]]) -> list[str]:
            keys = [tuple(ids) for ids in rows]
            if new := list(dict.fromkeys(key for key in keys if key not in decoded)):
                texts = self._tokenizer.batch_decode(
                    [list(key) for key in new], skip_special_tokens=True
                )
                decoded.update(zip(new, texts, strict=True))
            return [decoded[key] for key in keys]

        is_chat = not isinstance(seen.completions[0], str)
        data = [{name: row[name] for name in row if name != "prompt"} for row in seen.inputs]
        return word_columns(seen.prompts, seen.completions, data) | {
            "prompt_token_ids": seen.prompt_ids,
            "text": decode(written) if is_chat or seen.model_masks else seen.completions,
            "token_ids": seen.token_ids,
            "spelled_prompt": decode(seen.prompt_ids),
            "spelled": decode(seen.token_ids) if is_chat else seen.completions,
        }
