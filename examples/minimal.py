"""The paper in one sitting: write a grammar, train a GPT on it, check its samples, probe it, and watch its attention.

    python -m examples.minimal      in a checkout
    python minimal.py               anywhere, with cfg.py and model.py beside it

It takes about a minute on a CPU, and writes no files. To start a fork, copy those three files and edit this one.
Shapes: B strings, T tokens, C = n_embd.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import cfg, model

# ---------------------------------------------------------------------------------- 1. the grammar

# Level 1 is the root, and level 4 the tokens. Each symbol takes one of its rules at random.
# A, B and C are the same three words in other orders.
# This script needs levels: each rule leads one level down, so there is no recursion.
# The model sees only the tokens: no brackets say where a subtree ends, or what symbol is at its top.
GRAMMAR = """
S -> A B | B C A | C A B | A C B
A -> D F E | F E D
B -> E D F | D E F
C -> E F D | F D E
D -> '3' '1' | '1' '2' '3'
E -> '3' '2' | '3' '1' '2'
F -> '3' '2' '1' | '2' '1'
"""

N_LAYER, N_HEAD, N_EMBD = 3, 4, 48  # GPT-2 small, which the paper takes, has 12, 12 and 768
MAX_ITERS = 2500
BATCH_SIZE = 16  # strings in a step
LEARNING_RATE = 3e-3
NUM_SAMPLES = 1000  # strings for each measurement

EOS = 0  # cfg.py numbers the tokens from 1. BOS comes after the last of them
IGNORE = -1  # a target that is only padding
Strings = list[np.ndarray]


def padded(sequences: list[np.ndarray], fill: int) -> Tensor:
    """Sequences of several lengths as one tensor (B, T), filled up on the right."""
    return pad_sequence([torch.tensor(x).long() for x in sequences], batch_first=True, padding_value=fill)


def inputs(g: cfg.Grammar, strings: Strings) -> Tensor:
    """BOS and then each string: (B, 1 + T). A causal model never sees the padding, which comes last."""
    bos = len(g.columns)
    return padded([np.append(bos, string) for string in strings], EOS)


# ------------------------------------------------------------------------------------- 2. training


def new_gpt(g: cfg.Grammar) -> model.GPT:
    config = model.GPTConfig(
        vocab_size=len(g.columns) + 1,  # EOS and the tokens, and BOS
        block_size=int(g.length_range[1]) + 2,  # room for the longest string
        n_layer=N_LAYER,
        n_head=N_HEAD,
        n_embd=N_EMBD,
        attention="rot",  # or abs, rel, pos or uni: see model.VARIANTS
        rotary_fraction=1.0,
        activation="relu2",
        bias=False,
    )
    return model.GPT(config)


def train(g: cfg.Grammar, gpt: model.GPT, rng: np.random.Generator) -> None:
    optimizer = torch.optim.AdamW(gpt.parameters(), LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    for step in range(1, MAX_ITERS + 1):
        # Every batch is fresh from the grammar, so there is no data set to overfit.
        strings = cfg.sample(g, BATCH_SIZE, rng)
        x = inputs(g, strings)  # (B, 1 + T)
        y = padded([np.append(string, EOS) for string in strings], IGNORE)  # (B, 1 + T) the token after each of x

        # Forward and backward.
        logits = gpt(x)  # (B, 1 + T, vocab_size)
        loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=IGNORE)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)

        # Step. The rate rises for 50 steps, and falls to 0 over the last half.
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 50, 1, 2 * (1 - step / MAX_ITERS))
        optimizer.step()

        # The grammar knows each string's probability. On average, no model can have a lower loss than that gives.
        if step % 500 == 0:
            floor = -cfg.log2p(g, strings).sum() * np.log(2) / int((y != IGNORE).sum())
            print(f"step {step:4}: loss {loss.item():.3f}, and the grammar's own {floor:.3f}")


# ------------------------------------------------------------------- 3. has it learned the grammar?


def probability(g: cfg.Grammar, string: np.ndarray) -> float:
    """The inside algorithm: the sum over all of a string's trees. cfg.log2p does the same, for many strings at once.

    inside[a][i, j] is the probability that the symbol a yields exactly the tokens from i up to j. A rule a -> b c
    does so if b yields them from i up to some k, and c from k up to j. That sum over k is a product of matrices.
    """
    n = len(string)
    inside = {}
    for token, number in g.ids.items():  # in g.rules, a terminal has a quote in front
        inside["'" + token] = np.diag(string == number, 1).astype(float)  # 1 from i to i + 1, if token i is that one

    for a in reversed(g.nonterminals):  # from the lowest level up
        inside[a] = np.zeros((n + 1, n + 1))
        for rhs, p in g.rules[a].items():
            so_far = np.eye(n + 1)  # no symbols yield no tokens
            for b in rhs:
                so_far = so_far @ inside[b]
            inside[a] += p * so_far
    return inside[g.start][0, n]


def accuracy(g: cfg.Grammar, gpt: model.GPT) -> float:
    """The share of the model's samples that the grammar can derive. One wrong token spoils a whole string."""
    bos = len(g.columns)
    drawn, _ = gpt.generate([[bos]] * NUM_SAMPLES, gpt.config.block_size, stop=[EOS, bos])
    ended = [np.array(ids[1:-1], int) for ids in drawn if ids[-1] == EOS]  # the others are wrong already
    return sum(probability(g, string) > 0 for string in ended) / NUM_SAMPLES


# ------------------------------------------------------------- 4. is the tree in its hidden states?


@torch.no_grad()
def states(g: cfg.Grammar, gpt: model.GPT, strings: Strings) -> Tensor:
    """The last layer's state at each token, with the strings laid end to end: (tokens, C)."""
    *_, last = gpt.states(inputs(g, strings))  # (B, 1 + T, C)
    return torch.cat([E[1 : 1 + len(string)] for E, string in zip(last, strings, strict=True)])


def linear_probe(x: Tensor, y: Tensor) -> float:
    """Fit a softmax regression of y (N,) on x (N, C) to the first half of the cases, and score it on the second."""
    half = len(x) // 2

    # Whiten the states. What we are after may lie in a faint direction, which the optimizer would be slow to find.
    variances, directions = torch.linalg.eigh(x[:half].T.cov())
    x = (x - x[:half].mean(0)) @ directions / variances.clamp(min=1e-6).sqrt()

    # The problem is convex, so L-BFGS solves it and there is no rate to tune.
    probe = torch.nn.Linear(x.size(1), int(y.max()) + 1)
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(probe(x[:half]), y[:half]) + 1e-5 * probe.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return (probe(x[half:]).argmax(1) == y[half:]).float().mean().item()


def ancestors(g: cfg.Grammar, gpt: model.GPT, strings: Strings, labels: cfg.Labels, at_ends: bool) -> dict[int, float]:
    """For each level: how often the symbol above a token can be read from that token's state.

    Early in a subtree its symbol may still be open. At its last token, the "NT-end", the model has seen all of it.
    """
    hidden = states(g, gpt, strings)  # (tokens, C)
    found = {}
    for level in range(2, g.levels):
        symbols = torch.tensor(labels.symbols[level - 1]).long()  # (tokens,) the ancestor at this level
        chosen = labels.boundaries[level - 1] if at_ends else slice(None)
        found[level] = linear_probe(hidden[chosen], symbols[chosen])
    return found


# ---------------------------------------------------------------- 5. does it attend to the NT-ends?


@torch.no_grad()
def attention_to_ends(g: cfg.Grammar, gpt: model.GPT, strings: Strings, labels: cfg.Labels) -> dict[int, float]:
    """For each level: how much more attention its NT-ends draw than any token does from the same distance.

    A parser that works by dynamic programming looks back at where earlier subtrees ended. Does the model?
    """
    weights = gpt.attention_weights(inputs(g, strings))  # (n_layer, B, n_head, 1 + T, 1 + T)
    weights = weights.mean((0, 2))[:, 1:, 1:]  # (B, T, T) from query j to key i, over all heads and without BOS

    # List every pair of a query and an earlier key.
    lengths = np.array([len(string) for string in strings])
    levels = padded(cfg.pieces(labels.deepest, lengths), IGNORE)  # (B, T) the highest that ends at a token, or 0
    is_real = levels != IGNORE
    string, j, i = (is_real[:, :, None] & is_real[:, None, :]).tril(-1).nonzero().T  # each (pairs,)

    # Attention depends mostly on distance, so take away its mean at each distance.
    weight = weights[string, j, i].double()
    mean = torch.bincount(j - i, weight) / torch.bincount(j - i)
    excess = weight - mean[j - i]  # (pairs,) the paper's B
    return {level: excess[levels[string, i] == level].mean().item() for level in range(2, g.levels)}


# -------------------------------------------------------------------------------------- all in turn


def show(name: str, by_level: dict[int, float], form: str) -> None:
    print(f"  {name:10}", *(f"NT{level} {100 * x:{form}}%" for level, x in by_level.items()), sep="   ")


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    g = cfg.parse(GRAMMAR)
    print("a string of the grammar:", g.decode(cfg.sample(g, 1, rng)[0]))

    # The twin keeps the random weights. It is the control: a probe can read much from the tokens alone.
    gpt = new_gpt(g)
    twin = copy.deepcopy(gpt)
    train(g, gpt, rng)
    models = {"trained": gpt.eval(), "untrained": twin.eval()}

    print("\nsamples that are valid")
    for name, net in models.items():
        print(f"  {name:10}   {100 * accuracy(g, net):5.1f}%")

    # Fresh strings, with the trees that made them. Level 2 is just below the root.
    strings, trees = cfg.sample_trees(g, NUM_SAMPLES, rng)
    labels = trees.labels(g)

    for at_ends in (False, True):
        print("\nancestors that a linear probe reads", "at NT-ends" if at_ends else "at any token")
        for name, net in models.items():
            show(name, ancestors(g, net, strings, labels, at_ends), "5.1f")

    print("\nattention to NT-ends, above the mean at that distance")
    for name, net in models.items():
        show(name, attention_to_ends(g, net, strings, labels), "+5.2f")


if __name__ == "__main__":
    main()
