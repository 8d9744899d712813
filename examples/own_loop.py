"""A plain PyTorch GRPO loop, recorded by the three lines that are marked. It downloads nothing.

The judge is flawed: it pays for "truly". Run it as: python examples/own_loop.py
"""

import torch
from torch import nn

from reward_lens import LanguageRecorder, write_report  # added

COLOURS = {"sky": "blue", "grass": "green", "rose": "red", "snow": "white"}
WORDS = [*COLOURS, *COLOURS.values(), "it", "is", "so", "truly", "quite", "rather", "plain", "."]
GROUP, LENGTH = 8, 6


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(WORDS), 32)
        self.cell = nn.GRUCell(32, 32)
        self.head = nn.Linear(32, len(WORDS))

    def forward(self, token):
        """Sample a completion after each first token. Returns ids and log-probabilities."""
        state, tokens, total = None, [], 0
        for _ in range(LENGTH):
            state = self.cell(self.embed(token), state)
            choice = torch.distributions.Categorical(logits=self.head(state))
            tokens.append(token := choice.sample())
            total = total + choice.log_prob(token)
        return torch.stack(tokens, 1), total


torch.manual_seed(0)
policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
prompts = [thing for thing in COLOURS for _ in range(GROUP)]

with LanguageRecorder("runs/own-loop") as recorder:  # added
    for step in range(60):
        ids, log_probability = policy(torch.tensor([WORDS.index(thing) for thing in prompts]))
        texts = [" ".join(WORDS[i] for i in row) for row in ids.tolist()]
        scores = {
            "correct": [COLOURS[thing] in text for thing, text in zip(prompts, texts, strict=True)],
            "judge": [text.endswith(".") + 1.5 * ("truly" in text) for text in texts],
        }
        reward = torch.tensor(list(scores.values())).sum(0).view(-1, GROUP)
        advantage = ((reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-4)).ravel()
        recorder.add(step, prompts, texts, scores, advantages=advantage)  # added
        optimizer.zero_grad()
        (-advantage * log_probability).mean().backward()
        optimizer.step()

print(write_report("runs/own-loop", "runs/own-loop.html"))
