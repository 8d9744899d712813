"""What a TRL step and each kind of probe cost, from the shapes of the model and of the batch."""

from typing import Any

from reward_lens.probe import experts, zero
from reward_lens.probe.passes import is_checkpointed
from reward_lens.probe.weights import Tensors
from reward_lens.recorder.schedule import Costs
from reward_lens.tap.trl.settings import has_entropy_bonus, has_router_loss, is_rloo, weights_tokens

# In forward passes over the batch. Decoding is bound by memory, so it seldom takes less.
GENERATION, FAST_GENERATION = 2.0, 1.0
LISTENING = 0.08
# Handling one rollout's sketched coordinate takes as long as this many of a token's parameters.
PER_COORDINATE = 150
# Up to this many parameters × tokens, a batch's pass takes milliseconds whatever it does.
TINY = 2**26
UNCAPPED_TOKENS = 4096


def parameter_count(trainer: Any) -> int:
    return int(trainer.model.num_parameters())


def longest(trainer: Any) -> int:
    return int(trainer.args.max_completion_length or UNCAPPED_TOKENS)


def costs(trainer: Any, parameters: Tensors, sketched: int, can_ride: bool, alike: bool) -> Costs:
    """`alike` is whether the loss scores the distribution that was sampled."""
    args, count = trainer.args, parameter_count(trainer)
    trained = sum(p.numel() for p in parameters.values())
    tokens = longest(trainer)
    own_pass = 2.0 + any(map(is_checkpointed, trainer.model.modules()))
    generation = FAST_GENERATION if trainer.use_vllm else GENERATION
    is_reused = (
        args.steps_per_generation * trainer.num_iterations > args.gradient_accumulation_steps
    )
    terms = _has_kl_term(trainer) + has_entropy_bonus(trainer) + has_router_loss(trainer)
    work = min(sketched, trained) * (2 + PER_COORDINATE / tokens)
    work += 2 * experts.listening_work(trainer.model, min(1.0, sketched / trained))
    ride = LISTENING + work / (count - experts.idle_parameters(trainer.model))
    training = trainer.num_iterations * (own_pass + trained / count)
    parts = 1 + terms + 2 * (is_reused or weights_tokens(trainer))  # the stale and the clipped
    return Costs(
        batch=generation + bool(trainer.beta) + training,
        scoring=(3.0 if zero.are_cut(parameters.values()) else own_pass) * (1 if alike else 1.5),
        ride=ride if can_ride else None,
        budget=own_pass * trainer.num_iterations * parts,
        has_loss_terms=bool(terms),
        is_tiny=count * tokens * args.generation_batch_size <= TINY,
    )


def _has_kl_term(trainer: Any) -> bool:
    return bool(trainer.beta) and not is_rloo(trainer)
