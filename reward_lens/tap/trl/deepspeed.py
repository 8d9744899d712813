"""Where DeepSpeed keeps what other runs leave on the parameters. None of it takes a collective."""

from typing import Any

import torch
from torch import Tensor

from reward_lens.probe import zero
from reward_lens.probe.weights import Tensors


def engine(trainer: Any) -> Any:
    """None in a run without DeepSpeed."""
    return trainer.model_wrapped if trainer.is_deepspeed_enabled else None


def gradients(parameters: Tensors) -> dict[str, Tensor]:
    """This rank's part of each, just before the engine steps. They are not yet clipped."""
    if not all(parameter.is_cpu for parameter in parameters.values()):
        torch.accelerator.synchronize()  # other streams reduce and offload them
    parts = {name: _gradient(parameter) for name, parameter in parameters.items()}
    return {name: part for name, part in parts.items() if part is not None}


def stepped_type(engine: Any) -> torch.dtype:
    """The optimiser steps a copy of 16-bit weights, in which small updates add up."""
    return getattr(engine.optimizer, "master_weights_and_grads_dtype", torch.float32)


def _gradient(parameter: Any) -> Tensor | None:
    if zero.is_cut(parameter):
        # Not `safe_get_local_grad`, whose copies in float32 would all be held on the device.
        return parameter._z3_optimizer._get_fp32_grad_state_partition(parameter, True)[0]
    if not hasattr(parameter, "_hp_mapping"):  # stage 0
        return parameter.grad
    mapping = parameter._hp_mapping
    return mapping and mapping.get_lp_grad_fragment(parameter._index_in_param_group)
