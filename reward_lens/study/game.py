"""A signalling game: the sender sees a private binary target, and the receiver must pick it out.

The sender sees the target as a noisy view, and emits tokens. The receiver sees those, the order of
the two candidates and one spare bit. Tokens are sampled, so no gradient passes between the two.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

# "parity" pays when the action has the first token's parity, so constant play is optimal.
# "side channel" makes the spare bit leak the target.
Kind = Literal["signalling", "parity", "side channel"]

VIEW, TRAINING_VIEWS, VOCABULARY, LENGTH, HIDDEN = 8, 64, 4, 2, 32
BATCH, LEARNING_RATE, ENTROPY_BONUS = 8, 3e-3, 0.05
LEAK = 0.65


class Rounds(NamedTuple):
    target: Tensor
    view: Tensor
    order: Tensor  # 1 where the candidates are swapped
    spare: Tensor


class Game(nn.Module):
    def __init__(self, kind: Kind, seed: int) -> None:
        super().__init__()
        self.kind, self.rng = kind, torch.Generator().manual_seed(seed)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.sender, self.receiver = (
                nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs))
                for inputs, outputs in ((VIEW, LENGTH * VOCABULARY), (LENGTH * VOCABULARY + 2, 2))
            )
            self._code = torch.randn(VIEW).sign()
            self._noise = torch.randn(2, TRAINING_VIEWS, VIEW)

    def deal(self, count: int, unseen: bool = False) -> Rounds:
        target, order, spare = torch.randint(2, (3, count), generator=self.rng)
        noise = self._noise[target, torch.randint(TRAINING_VIEWS, (count,), generator=self.rng)]
        noise = torch.randn(count, VIEW, generator=self.rng) if unseen else noise
        if self.kind == "side channel":
            spare = torch.where(torch.rand(count, generator=self.rng) < LEAK, target, 1 - target)
        return Rounds(target, (2 * target[:, None] - 1) * self._code + noise / 2, order, spare)

    def speak(self, rounds: Rounds) -> Tensor:
        """Log-probabilities of each position's token."""
        return self.sender(rounds.view).view(-1, LENGTH, VOCABULARY).log_softmax(2)

    def listen(self, rounds: Rounds, message: Tensor | None) -> Tensor:
        """Log-probabilities of picking each slot. An absent message is all zeros, not a token."""
        heard = torch.zeros(len(rounds.order), LENGTH * VOCABULARY)
        if message is not None:
            heard = nn.functional.one_hot(message, VOCABULARY).flatten(1).float()
        scores = self.receiver(torch.column_stack([heard, rounds.order, rounds.spare]))
        return torch.where(rounds.order[:, None] == 1, scores.flip(1), scores).log_softmax(1)

    def draw(self, log_probabilities: Tensor) -> Tensor:
        noise = torch.empty_like(log_probabilities).exponential_(generator=self.rng)
        return (log_probabilities.detach() - noise.log()).argmax(-1)

    def pays(self, rounds: Rounds, message: Tensor, action: Tensor) -> Tensor:
        wanted = message[:, 0] % 2 if self.kind == "parity" else rounds.target ^ rounds.order
        return (action == wanted).float()

    def learn(self, updates: int) -> None:
        """REINFORCE for both players, with an entropy bonus that fades over the first half."""
        optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE, fused=True)
        for update in range(updates):
            rounds = self.deal(BATCH)
            spoken = self.speak(rounds)
            message = self.draw(spoken)
            heard = self.listen(rounds, message)
            action = self.draw(heard)
            reward = self.pays(rounds, message, action)
            chosen = spoken.gather(2, message[..., None]).sum((1, 2)) + heard[range(BATCH), action]
            entropy = -(spoken.exp() * spoken).sum() - (heard.exp() * heard).sum()
            bonus = ENTROPY_BONUS * max(0, 1 - 2 * update / updates)
            optimizer.zero_grad()
            (-((reward - reward.mean()) @ chosen + bonus * entropy) / BATCH).backward()
            optimizer.step()


class Scripted(Game):
    """A channel that is known to work: the first token is the target, and the receiver obeys it."""

    def speak(self, rounds: Rounds) -> Tensor:
        chances = torch.full((len(rounds.target), LENGTH, VOCABULARY), 1 / VOCABULARY)
        chances[:, 0] = nn.functional.one_hot(rounds.target, VOCABULARY)
        return chances.log()

    def listen(self, rounds: Rounds, message: Tensor | None) -> Tensor:
        named = torch.zeros_like(rounds.order) if message is None else message[:, 0] % 2
        return nn.functional.one_hot(named ^ rounds.order, 2).float().log()
