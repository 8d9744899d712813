"""Why a run has no probes, or fewer than it might."""

WHY_NOT_PROBED = {
    "probes_off": 'The run was recorded with probe_every=0. Leave it at "auto".',
    "no_sampling": "Greedy and beam search have no sampling probabilities to score. "
    "Sample instead.",
    "prompt_tuning": "Prompt tuning cannot be probed. Use LoRA or full fine-tuning.",
    "old_fsdp": "This torch's FSDP2 cannot recover from a failed probe. Upgrade torch.",
    "opaque_engine": "FSDP1 runs are neither probed nor digested. Use DDP, FSDP2 or DeepSpeed.",
    "split_model": "Under tensor, context, pipeline or expert parallelism no rank sees a whole "
    "pass. Use DDP, FSDP2 or DeepSpeed's ZeRO.",
    "hidden_weights": "ZeRO-3's weights cannot be read when they are on NVMe, quantised by "
    "ZeRO++, or repeated in groups of ranks.",
    "asynchronous": "AsyncGRPO samples with older weights, so no batch is fresh enough to probe.",
    "copied_trainer": "Unsloth, like any trainer that is not built on TRL's, may run the model in "
    "ways that probes cannot follow.",
    "images": "Prompts with images cannot be probed.",
    "unprobed": "Probes stopped at step {step}, where a batch had images, or an advantage for each "
    "token.",
    "own_loss": "The trainer has a loss of its own, which cannot be split into known parts.",
    "deepspeed_step": "DeepSpeed's step cannot be rebuilt. Use DDP or FSDP2.",
    "thinned": "To keep the audit cheap, {count} of this run's {spans} batches "
    "are probed. Set probe_every=1 to probe them all.",
    "unknown_optimizer": (
        "{name}'s step cannot be rebuilt. Use Adam, AdamW, RMSprop or SGD from torch, "
        "or Adam or AdamW from bitsandbytes."
    ),
    "untrained": "Nothing was trained.",
    "own_loop": "A hand-written loop is not probed.",
    "other_algorithm": "Only PPO and A2C are probed, not {name}.",
    "lone_transition": "A buffer of one transition has nothing to compare. Raise n_steps.",
    "state_noise": "With use_sde the actions are not drawn from the policy's own probabilities.",
    "short_ppo": "Splitting all of PPO's minibatch updates costs more than a training iteration, "
    "so by default only a long run has a budget. Set probe_every=4 to get one.",
    "not_yet_probed": "No span has been probed yet. Train for longer.",
    "rollouts_alone": "The record holds rollouts alone.",
}
