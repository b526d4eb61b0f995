"""GRPO with replay: a tiny transformer learns to count, from rewards alone.

The prompt "3 4" asks for the three digits after 4, in base 6, and then the end token: "5 0 1 END". Right answers have 2
to 6 tokens. A prompt's group of rollouts is one step of the buffer. The goal is to answer 29 of the 30 prompts exactly,
with greedy decoding. The model is trained with replay, and then by two methods that use only the last round's rollouts.
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import jitreplay as jr

GOAL = 0.95
DIGITS = 6
END = DIGITS  # the token that ends an answer
PROMPT, ANSWER = 2, DIGITS  # a prompt's tokens, and the most that an answer has
PROMPTS = torch.cartesian_prod(torch.arange(1, DIGITS), torch.arange(DIGITS))  # how many digits, and after which
GROUP = 8  # rollouts of each prompt
ROUND = 8  # prompts in a round
BUDGET = 256  # tokens in a micro-batch
WIDTH, HEADS, LAYERS = 32, 2, 1
CLIP = 0.2
EVALUATE_EVERY = 5  # rounds


class Method(NamedTuple):
    updates: int  # gradient steps in a round, each on as many groups as the round kept
    uses: int
    lag: int  # in rounds
    learning_rate: float
    entropy: float  # the weight of its bonus


METHODS = {
    "replay": Method(updates=4, uses=8, lag=2, learning_rate=1e-3, entropy=0.15),
    "fresh": Method(updates=1, uses=1, lag=0, learning_rate=3e-3, entropy=0.15),
    "epochs": Method(updates=4, uses=4, lag=0, learning_rate=3e-3, entropy=0.15),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, visible)
        x = x + self.merge(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(DIGITS + 1, WIDTH), nn.Embedding(PROMPT + ANSWER, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, DIGITS + 1))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Log-probabilities of the next token. A row may hold several sequences, each with positions from 0."""
        sequence = (positions == 0).cumsum(0)
        visible = (sequence[:, None] == sequence).tril()
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, visible)
        return self.head(x).log_softmax(-1)


@torch.no_grad()
def generate(model: Transformer, prompts: torch.Tensor, greedy: bool = False) -> tuple[jr.RaggedArray, jr.RaggedArray]:
    """Each prompt with its answer, and the log-probabilities of the answer's tokens."""
    tokens, log_probs = nn.functional.pad(prompts, (0, ANSWER), value=-1), torch.zeros(len(prompts), ANSWER)
    rows = torch.arange(len(prompts))  # those that haven't ended
    for length in range(PROMPT, PROMPT + ANSWER):
        scores = model(tokens[rows, :length], torch.arange(length))[:, -1]
        chosen = scores.argmax(1) if greedy else torch.multinomial(scores.exp(), 1)[:, 0]
        tokens[rows, length], log_probs[rows, length - PROMPT] = chosen, scores.gather(1, chosen[:, None])[:, 0]
        rows = rows[chosen != END]
        if not len(rows):
            break
    real = tokens >= 0
    lengths = real.sum(1)
    return jr.RaggedArray(tokens[real], lengths), jr.RaggedArray(log_probs[real[:, PROMPT:]], lengths - PROMPT)


def reward(tokens: list[int]) -> float:
    """The tokens before the first mistake, as a share of the answer or the right one, whichever is longer."""
    count, start, *answer = tokens
    right = [(start + step) % DIGITS for step in range(1, count + 1)] + [END]
    mistakes = (place for place, pair in enumerate(zip(answer, right, strict=False)) if pair[0] != pair[1])
    return next(mistakes, len(right)) / max(len(right), len(answer))


def evaluate(model: Transformer) -> float:
    tokens, _ = generate(model, PROMPTS, greedy=True)
    return float(np.mean([reward(each) == 1 for each in tokens.tolist()]))


def collect(model: Transformer, buffer: jr.ReplayBuffer, version: int) -> int:
    """Store a round's groups, and return how many. One whose rewards are all equal has no gradient, and is dropped."""
    prompts = PROMPTS[torch.randperm(len(PROMPTS))[:ROUND]]
    tokens, log_probs = generate(model, prompts.repeat_interleave(GROUP, 0))
    rewards = torch.tensor([reward(each) for each in tokens.tolist()])
    groups = torch.arange(ROUND * GROUP).view(ROUND, GROUP)
    kept = groups[rewards[groups].amax(1) > rewards[groups].amin(1)]
    buffer.extend(tokens=tokens[kept], log_probs=log_probs[kept], reward=rewards[kept], version=[version] * len(kept))
    return len(kept)


def accumulate_gradients(model: Transformer, batch: jr.Batch, entropy_weight: float, budget: int = BUDGET) -> None:
    """Of the clipped loss, as a mean over the batch's answer tokens. Each micro-batch is one row, with no padding."""
    advantages = ((batch.reward - batch.reward.mean(1, keepdim=True)) / batch.reward.std(1, keepdim=True)).flatten()
    for rows in jr.pack(batch.tokens.lengths, budget):
        tokens, old = batch.tokens.flatten()[rows], batch.log_probs.flatten()[rows]
        ids = tokens.values.long()
        positions = torch.arange(len(ids)) - tokens.offsets[:-1].repeat_interleave(tokens.lengths)
        is_answer = positions >= PROMPT
        scores = model(ids[None], positions)[0, :-1][is_answer[1:]]
        ratio = (scores.gather(1, ids[is_answer, None])[:, 0] - old.values).exp()
        advantage = advantages[rows].repeat_interleave(old.lengths)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        entropy = -(scores.exp() * scores).sum(1)
        (-(gain + entropy_weight * entropy).sum() / len(batch.log_probs.values)).backward()


def make_buffer(method: Method, seed: int) -> jr.ReplayBuffer:
    fields = {
        "tokens": jr.Ragged("int32", max_length=PROMPT + ANSWER, count=GROUP),
        "log_probs": jr.Ragged("float32", max_length=ANSWER, count=GROUP),
        "reward": jr.Field(GROUP),
        "version": jr.Field((), "int64"),
    }
    expire = jr.Expire(uses=method.uses, field="version", lag=method.lag)
    return jr.ReplayBuffer(ROUND * (method.lag + 1), fields, expire=expire, seed=seed)


def train(method: Method, seed: int, rounds: int) -> tuple[int, float]:
    """The rollouts generated, dropped ones too, until the goal or the last round, and the share of exact answers."""
    torch.manual_seed(seed)
    model, buffer = Transformer(), make_buffer(method, seed)
    optimizer = torch.optim.Adam(model.parameters(), method.learning_rate, fused=True)
    for version in range(1, rounds + 1):
        buffer.advance(version)
        if kept := collect(model, buffer, version):
            for _ in range(method.updates):
                optimizer.zero_grad()
                accumulate_gradients(model, buffer.sample(kept), method.entropy)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        if version % EVALUATE_EVERY == 0 and evaluate(model) >= GOAL:
            break
    return version * ROUND * GROUP, evaluate(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=3, help="how many to run; with replay, each must meet the goal")
    parser.add_argument("--rounds", type=int, default=600, help=f"the most in a run, of {ROUND * GROUP} rollouts each")
    args = parser.parse_args()
    if args.seed < 0 or min(args.seeds, args.rounds) < 1:
        parser.error("--seed must be at least 0, and --seeds and --rounds at least 1")
    torch.set_num_threads(1)

    missed = False
    for seed in range(args.seed, args.seed + args.seeds):
        for name, method in METHODS.items():
            rollouts, exact = train(method, seed, args.rounds)
            print(f"Seed {seed}, {name}: {exact:.0%} exact answers after {rollouts:,} rollouts.", flush=True)
            missed |= name == "replay" and exact < GOAL
    if missed:
        sys.exit(f"With replay, a model didn't answer {GOAL:.0%} of the prompts exactly.")


if __name__ == "__main__":
    main()
