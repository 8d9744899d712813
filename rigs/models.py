"""Tiny models of the architectures in use, over the oracle's five tokens."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 5,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_GROUPED = _ROUTING | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
MIXTURES = {
    "mixtral": _ROUTING | {"num_local_experts": 4},
    "qwen2_moe": _ROUTING | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "qwen3_moe": _ROUTING | {"num_experts": 4},
    "deepseek_v3": _GROUPED | {"first_k_dense_replace": 0} | dict.fromkeys(_LATENT, 8),
    # Transposed and interleaved, with biases and attention sinks.
    "gpt_oss": _ROUTING | {"num_local_experts": 4},
    # With no gate.
    "nemotron_h": _GROUPED
    | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 8},
}


def tiny(kind, experts_implementation=None, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | MIXTURES.get(kind, {}) | changes)
    return AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
