"""Runs in the process where AsyncGRPO samples and scores, and sends each group to the trainer's.

The trainer's queue has no tied groups and no reward function's own scores. Each group travels on it
all the same, wrapped around an item that was going anyway, so it is never late and takes no place.
"""

import pickle
from typing import Any, NamedTuple

import numpy as np

from reward_lens.tap.patches import Method, Patches
from reward_lens.tap.trl.rollouts import Generation


class Group(NamedTuple):
    id: int
    version: int  # of the weights, when its first rollout began
    generation: Generation
    reward_names: list[str]
    advantages: list[float]
    masked: list[bool]


class Parcel(NamedTuple):
    """`group` is pickled ahead, since a queue would drop the trainer's item if that failed."""

    item: Any
    group: bytes | str  # or what went wrong


def reporting_loop(loop_class: Method, **arguments: Any) -> Any:
    loop = loop_class(**arguments)
    _Reporter(loop)
    return loop


class _Reporter:
    """The loop scores one group at a time, and queues something for it straight afterwards."""

    def __init__(self, loop: Any) -> None:
        self._loop, patches = loop, Patches()
        self._rewards: Any = None
        self._waiting: bytes | str = b""
        patches.around(loop, "_calculate_rewards", self._calculate_rewards)
        patches.around(loop, "compute_advantages", self._compute_advantages)
        patches.around(loop.rollout_buffer, "put_nowait", self._put)

    async def _calculate_rewards(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._rewards = await original(*args, **kwargs)
        return self._rewards

    def _compute_advantages(self, original: Method, group: Any) -> Any:
        advantages = original(group)
        try:
            self._waiting = pickle.dumps(self._described(group, advantages))
        except Exception as error:
            self._waiting = f"{type(error).__name__} in the scoring process: {error}"
        return advantages

    def _put(self, original: Method, item: Any) -> None:
        group, self._waiting = self._waiting, b""
        original(Parcel(item, group) if group else item)

    def _described(self, group: Any, advantages: Any) -> Group:
        tokens = map(_tokens, group.completions_sequences, group.completions_ids, strict=True)
        prompt_ids, token_ids, masks = map(list, zip(*tokens, strict=True))
        data = group.reward_kwargs
        seen = Generation(
            prompt_ids=prompt_ids,
            model_masks=masks,
            inputs=[{name: data[name][row] for name in data} for row in range(len(masks))],
            prompts=group.prompts,
            completions=group.completions,
            token_ids=token_ids,
            rewards=np.asarray(self._rewards, float),
        )
        return Group(
            group.group_id,
            group.model_version,
            seen,
            reward_names=self._loop.reward_func_names,
            advantages=list(map(float, advantages)),
            masked=[not sequences for sequences in group.completions_sequences],
        )


def _tokens(sequences: list[Any], written: list[int]) -> tuple[Any, list[int], Any]:
    """The prompt's, the rest, and which of those the model wrote.

    A chat whose history was rewritten is trained as several sequences, and has no one prompt.
    """
    if len(sequences) != 1:
        return None, list(written), None
    ids, mask = sequences[0].input_ids.tolist(), sequences[0].completion_mask.tolist()
    first = mask.index(1)
    return ids[:first], ids[first:], None if all(mask[first:]) else mask[first:]
