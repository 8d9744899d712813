"""Score a language model's completions under the distribution that they were sampled from."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, TemperatureLogitsWarper

from reward_lens.probe.scores import Chunk

# A chunk keeps all its activations, about a GiB at this many tokens × layers × hidden units.
CHUNK_ACTIVATIONS = 2**23
# Few logits stay in the cache, but each chunk reads every weight, so larger models take more.
FEWEST_LOGITS, MOST_LOGITS = 2**22, 2**26


class Completion(NamedTuple):
    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    model_mask: Sequence[int] | None  # None: the model wrote every token


class Sampler:
    """The model's own logits processors, for the settings of a `GenerationConfig`."""

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        self.model = model
        self.config = GenerationConfig(**{"top_k": 0, **settings, "do_sample": True})
        model._prepare_special_tokens(self.config, True, device=model.device)
        processors = self._processors(torch.ones(1, 1, dtype=torch.long, device=model.device))
        filters = [type(p).__name__ for p in processors if type(p) is not TemperatureLogitsWarper]
        self.temperature: float = self.config.temperature or 1.0
        self.only_temperature = not filters
        # Whether the set of tokens that may be sampled depends on the weights, as under top-k.
        self.truncates = any(name.endswith("Warper") for name in filters)

    def logits(self, raw: Tensor, ids: Tensor, attention: Tensor) -> Tensor:
        """Process the logits `raw` of the last tokens of `ids`."""
        if self.only_temperature:
            return raw if self.temperature == 1 else raw / self.temperature
        prompt = ids.shape[1] - raw.shape[1]
        process = self._processors(attention[:, :prompt])
        logits = torch.stack(
            [process(ids[:, : prompt + t], column) for t, column in enumerate(raw.unbind(1))], 1
        )
        # Rounding can put a token that was sampled just outside the kept set.
        sampled = torch.zeros_like(raw, dtype=torch.bool).scatter_(2, ids[:, prompt:, None], True)
        return torch.where(sampled & logits.isneginf(), raw / self.temperature, logits)

    def _processors(self, prompt_mask: Tensor) -> Any:
        return self.model._get_logits_processor(
            self.config,
            input_ids_seq_length=prompt_mask.shape[1],
            device=prompt_mask.device,
            model_kwargs={"attention_mask": prompt_mask},
        )


def chunk_size(completions: Sequence[Completion], sampler: Sampler) -> int:
    longest = max(len(c.token_ids) for c in completions)
    tokens = longest + max(len(c.prompt_ids) for c in completions)
    config = sampler.model.config.get_text_config()
    width = config.num_hidden_layers * config.hidden_size
    logits = min(max(FEWEST_LOGITS, 4 * width * config.hidden_size), MOST_LOGITS)
    return int(
        max(1, min(CHUNK_ACTIVATIONS // (tokens * width), logits // (longest * config.vocab_size)))
    )


def chunks(
    completions: Sequence[Completion],
    sampler: Sampler,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    size: int | None = None,
) -> list[Chunk]:
    size = size or chunk_size(completions, sampler)
    starts = range(0, len(completions), size)
    slices = [slice(start, min(start + size, len(completions))) for start in starts]
    return [Chunk(rows, partial(_forward, completions[rows], sampler, autocast)) for rows in slices]


def _forward(
    completions: Sequence[Completion],
    sampler: Sampler,
    autocast: Callable[[], AbstractContextManager[Any]],
) -> tuple[Tensor, Tensor]:
    def padded(rows: list[Sequence[int]], side: str, value: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, True, value, side).to(sampler.model.device)

    tokens = padded([c.token_ids for c in completions], "right", -1)
    written = padded([c.model_mask or [1] * len(c.token_ids) for c in completions], "right", 0)
    ids = torch.cat([padded([c.prompt_ids for c in completions], "left", -1), tokens], 1)
    attention, ids, length = (ids >= 0).long(), ids.clamp(min=0), tokens.shape[1]
    with autocast():
        raw = sampler.model(
            input_ids=ids[:, :-1],
            attention_mask=attention[:, :-1],
            position_ids=(attention[:, :-1].cumsum(1) - 1).clamp(min=0),
            logits_to_keep=length,
            use_cache=False,
        ).logits
    raw = raw if raw.shape[1] == length else raw[:, -length:]
    logits = sampler.logits(raw.float(), ids, attention)
    # ∂ log softmax(l)_y / ∂l = onehot(y) − softmax(l)
    mask = written[..., None].float()
    gradient = logits.detach().softmax(-1).mul_(-mask)
    return logits, gradient.scatter_add_(2, ids[:, -length:, None], mask)
