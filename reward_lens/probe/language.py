"""Score a language model's completions, in passes of our own, as they were sampled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, TemperatureLogitsWarper

from reward_lens.probe import passes, shards
from reward_lens.probe.head import Head, positions
from reward_lens.probe.scores import Listener, Tally
from reward_lens.probe.sketch import Sketch
from reward_lens.probe.weights import Tensors

# Without checkpointing, a chunk keeps about a GiB at this many tokens × layers × hidden units.
CHUNK_ACTIVATIONS = 2**23


class Completion(NamedTuple):
    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    model_mask: Sequence[int] | None  # None: the model wrote every token
    candidates: Tensor | None = None  # that the sampler says each token came from, padded with −1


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
        self._reads_history = not all(name.endswith("Warper") for name in filters)

    def logits(self, raw: Tensor, ids: Tensor, prompt_mask: Tensor) -> Tensor:
        """Process the logits `raw` of the last tokens of `ids`."""
        if self.only_temperature:
            return raw / self.temperature
        first, process = ids.shape[1] - raw.shape[1], self._processors(prompt_mask)
        if self._reads_history:
            columns = enumerate(raw.unbind(1), first)
            logits = torch.stack([process(ids[:, :t], column) for t, column in columns], 1)
        else:
            logits = process(ids, raw.flatten(0, 1)).view_as(raw)
        # Rounding can put a token that was sampled just outside the kept set.
        sampled = torch.zeros_like(raw, dtype=torch.bool).scatter_(2, ids[:, first:, None], True)
        return torch.where(sampled & logits.isneginf(), raw / self.temperature, logits)

    def _processors(self, prompt_mask: Tensor) -> Any:
        return self.model._get_logits_processor(
            self.config,
            input_ids_seq_length=prompt_mask.shape[1],
            device=prompt_mask.device,
            model_kwargs={"attention_mask": prompt_mask},
        )


class Scorer:
    """A model with the means to hear its scores."""

    def __init__(
        self,
        model: Any,
        parameters: Tensors,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        head_type: torch.dtype | None = None,
    ) -> None:
        self.model, self.parameters, self.autocast = model, parameters, autocast
        self.listener, self.head = Listener(model, parameters), Head(model, parameters, head_type)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """For passes of our own, which leave the model as it was."""
        model, parameters = self.model, self.parameters
        with (
            passes.borrowed(model, parameters),
            passes.without_cached_casts(),
            shards.passing(model) if shards.are_sharded(parameters) else nullcontext(),
            torch.enable_grad(),
            self.listener.alone(model.device),
        ):
            for module in filter(passes.is_reentrant, model.modules()):
                checkpoint: Any = module._gradient_checkpointing_func
                vars(module)["_gradient_checkpointing_func"] = partial(
                    checkpoint, use_reentrant=False
                )
            yield

    def chunks(self, completions: Sequence[Completion], rows: np.ndarray) -> list[np.ndarray]:
        """These `rows` of the completions, as many at a time as fit."""
        if not len(rows):
            return []
        tokens = max(len(c.prompt_ids) for c in completions)
        tokens += max(len(c.token_ids) for c in completions)
        config = self.model.config.get_text_config()
        size = CHUNK_ACTIVATIONS // (tokens * config.num_hidden_layers * config.hidden_size) or 1
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def score(
        self, chunk: Sequence[Completion], sampler: Sampler, sketches: Iterable[Sketch]
    ) -> Tally:
        """With dropout off."""

        def padded(rows: Iterable[Sequence[int]], side: str, value: int) -> Tensor:
            tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
            return pad_sequence(tensors, True, value, side).to(self.model.device)

        tokens = padded((c.token_ids for c in chunk), "right", -1)
        written = padded((c.model_mask or [1] * len(c.token_ids) for c in chunk), "right", 0)
        ids = torch.cat([padded((c.prompt_ids for c in chunk), "left", -1), tokens], 1)
        attention, ids, length = (ids >= 0).long(), ids.clamp(min=0), tokens.shape[1]
        kept = [c.candidates[:length] for c in chunk if c.candidates is not None]
        tally = Tally(len(chunk), sketches)
        with self.passing():
            _stop_dropout(self.model)
            with self.listener.following(tally) as hidden, self.autocast():
                last = self.model(
                    input_ids=ids[:, :-1],
                    attention_mask=attention[:, :-1],
                    position_ids=(attention[:, :-1].cumsum(1) - 1).clamp(min=0),
                    logits_to_keep=1,
                    use_cache=False,
                ).logits
            process = partial(sampler.logits, prompt_mask=attention[:, :-length])
            slope = self._through_head(tally, ids, written, process, _stacked(kept, length))
            # FSDP2 starts its own backward pass at the model's output.
            self.listener.backward([*hidden, last], [slope, torch.zeros_like(last)])
        return tally

    def _through_head(
        self,
        tally: Tally,
        ids: Tensor,
        written: Tensor,
        process: Callable[[Tensor, Tensor], Tensor],
        candidates: Tensor | None,
    ) -> Tensor:
        """Score the head, and give ∂ Σ log π / ∂ hidden states."""
        length, slope = written.shape[1], torch.zeros_like(tally.hidden)
        weight, bias = self.head.gathered()
        hidden = tally.hidden[:, -length:].to(weight.device, self.head.dtype)
        weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        ids, written = ids.to(weight.device), written.to(weight.device)
        for at in positions(hidden, len(weight)):
            raw = functional.linear(hidden[:, at], weight, bias).float().requires_grad_()
            so_far = ids[:, : ids.shape[1] - length + at.stop]
            logits = process(self.head.shaped(raw)[0], so_far)
            if candidates is not None:
                logits = _among(logits, candidates[:, at].to(weight.device))
            # ∂ log softmax(l)_y / ∂l = onehot(y) − softmax(l)
            mask = written[:, at, None].float()
            pull = logits.detach().softmax(-1).mul_(-mask)
            pull.scatter_add_(2, so_far[:, -raw.shape[1] :, None], mask)
            (gradient,) = torch.autograd.grad(logits, raw, pull)
            self.head.add(tally, hidden[:, at], gradient)
            slope[:, -length:][:, at] = gradient.to(weight.dtype) @ weight
        return slope


def _stacked(candidates: list[Tensor], length: int) -> Tensor | None:
    if not candidates:
        return None
    most = max(each.shape[1] for each in candidates)
    room = [(0, most - each.shape[1], 0, length - len(each)) for each in candidates]
    return torch.stack(list(map(partial(functional.pad, value=-1), candidates, room, strict=True)))


def _among(logits: Tensor, candidates: Tensor) -> Tensor:
    """Padding repeats a position's first candidate, or past the end stands for any token."""
    candidates = candidates.where(candidates >= 0, candidates[..., :1].clamp(min=0))
    kept = torch.zeros_like(logits, dtype=torch.bool).scatter_(2, candidates, True)
    return logits.masked_fill(~kept, -torch.inf)


def _stop_dropout(model: Any) -> None:
    for module in model.modules():
        if passes.is_checkpointed(module):  # which eval mode would stop too
            if isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
        # In eval mode bitsandbytes repacks a quantised weight in place, and for good.
        elif not any(hasattr(p, "quant_state") for p in module.parameters(recurse=False)):
            module.training = False
