"""Trainers and models that differ from TRL's own, over the oracle's five tokens."""

import sys
import types
from pathlib import Path
from unittest import mock

import torch
from datasets import Dataset
from PIL import Image
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from trl import GRPOTrainer
from trl.trainer import grpo_trainer

from rigs import oracle

CHAT = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} "
    "{% else %}{% for part in message.content %}{{ part.text or '<image>' }} {% endfor %}"
    "{% endif %}{% endfor %}"
)


def reinforce(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """A `compute_loss` that uses nothing of TRL's."""
    tokens, mask = inputs["completion_ids"], inputs["completion_mask"]
    ids = torch.cat([inputs["prompt_ids"], tokens], 1)
    logits = model(ids, torch.cat([inputs["prompt_mask"], mask], 1)).logits
    scores = logits[:, -tokens.shape[1] - 1 : -1].log_softmax(-1).gather(2, tokens[..., None])
    return -(inputs["advantages"] * (scores[..., 0] * mask).sum(1)).mean()


class OwnLoss(GRPOTrainer):
    compute_loss = reinforce


class Logging(GRPOTrainer):
    """Overrides `compute_loss`, and leaves the loss to TRL."""

    def compute_loss(self, model, inputs, **options):
        self._metrics["train"]["rows"].append(len(inputs["advantages"]))
        return super().compute_loss(model, inputs, **options)


def copy_of_grpo():
    """As Unsloth makes its trainer: TRL's source under another name, with the loss replaced."""
    module = types.ModuleType("UnslothGRPOTrainer")
    module.__package__ = grpo_trainer.__package__
    source = Path(grpo_trainer.__file__).read_text()
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        exec(compile(source, module.__name__, "exec"), vars(module))
    module.GRPOTrainer.compute_loss = reinforce
    return module.GRPOTrainer


def with_images(is_streamed=False):
    """Settings for `oracle.trainer`: a Llava, and a picture with each prompt.

    A stream that is mapped does not know its columns.
    """
    tokenizer = oracle.tokenizer([*oracle.WORDS, "<image>"])
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 4}, crop_size=4)
    processor = LlavaProcessor(
        pixels, tokenizer, 4, "default", chat_template=CHAT, num_additional_image_tokens=1
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=4, patch_size=4)
    text = oracle.llama(vocab_size=6).config
    config = LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=5, vision_feature_layer=-1
    )
    rows = [
        {"prompt": [{"role": "user", "content": prompt}], "image": Image.new("RGB", (4, 4), colour)}
        for prompt, colour in zip(oracle.PROMPTS, ("red", "green", "blue"), strict=True)
    ]
    dataset = Dataset.from_list(rows * 20)
    return {
        "model": LlavaForConditionalGeneration(config),
        "dataset": dataset.to_iterable_dataset().map(dict) if is_streamed else dataset,
        "extra": {"processing_class": processor},
        "generation_kwargs": {"suppress_tokens": [5]},
    }
