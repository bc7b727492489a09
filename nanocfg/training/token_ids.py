"""The ids on which someone else's model was trained: as its files declare them, checked against the model itself."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nanocfg import cfg, configurator, console, data, exact


# A model that has learned the grammar is within a few tenths of a nat of it. With a wrong id it is several nats off.
_FITS = 1.0  # nats above the grammar's loss, within which a spelling fits. To overrule the files, it must also gain this much
_PLAINER = 0.3  # what one spelling must gain on a plainer one, which is more than the noise of a few strings
_SMALL = 1000  # in a vocabulary up to this size every id is tried as a mark; in a larger one, only those that are named


class Declared(NamedTuple):
    tokens: dict[str, Any]  # spelling -> id
    starts: list[Any]  # ids that are said to begin a text, the likeliest first. None stands for one that is not said
    ends: list[Any]  # and to end one
    lack: str = ""  # why there are no tokens
    is_assumed: bool = False  # no file declares them


class _Spelling(NamedTuple):
    """A way to write strings in ids. Ours have one id before a string, and one for a terminal wherever it stands."""

    start: list[int]
    first: list[int]  # for each terminal, its id at the start of a string
    later: list[list[int]]  # and its ids anywhere else
    end: int

    @classmethod
    def of(cls, v: data.Vocabulary) -> "_Spelling":
        return cls([v.bos], list(v.ids[1:]), [[i] for i in v.ids[1:]], v.ids[0])


def table(g: cfg.Grammar, declared: Declared, flags: Sequence[str], size: int, name: str) -> data.Vocabulary:
    """BOS, EOS and each terminal: from --ids, or else as declared."""
    ends = [i for i in declared.ends if i is not None and i < size] + [None]
    starts = [i for i in declared.starts if i is not None and i < size] + ends
    places = ["BOS", "EOS", *g.tokens]
    ids: list[Any] = [starts[0], ends[0], *map(declared.tokens.get, g.tokens)]
    for flag in flags:
        place, _, number = flag.rpartition("=")
        if place not in places or not number.isdecimal() or int(number) >= size:
            raise configurator.Mistake(f"--ids takes BOS, EOS or a terminal, and an id below {size}: got {flag!r}")
        ids[places.index(place)] = int(number)

    for k, (place, i) in enumerate(zip(places, ids, strict=True)):
        if i is None or i >= size or (k >= 2 and ids.index(i) < k):
            cause = declared.lack or f"has no single token of its own for {place!r}"
            raise configurator.Mistake(f"{name} {cause}: give the ids, as in --ids BOS=4 EOS=5 {g.tokens[0]}=0")
    return data.Vocabulary(size, tuple(ids[1:]), ids[0])


class _Trial:
    """A model on a few valid strings, however they are spelt."""

    def __init__(self, g: cfg.Grammar, gpt: Any) -> None:
        self.gpt = gpt
        drawn = dict.fromkeys(map(tuple, cfg.sample(g, 12, cfg.random_stream(0, "ids"), g.max_length)))
        self.strings = sorted(filter(len, drawn), key=len)[:6]
        rows = exact.next_rows(g, [np.array(x) for x in self.strings])
        self.floor = [-np.log(p[range(len(p)), [*x, 0]]) for x, p in zip(self.strings, rows, strict=True)]

    @torch.no_grad()
    def nats(self, way: _Spelling) -> tuple[list[np.ndarray], int]:
        """For each string the loss at each token and at the end; and the id that the model would rather end with."""
        found = []
        endings = torch.zeros(self.gpt.config.vocab_size)
        for string in self.strings:
            words = [[way.first[string[0] - 1]], *(way.later[t - 1] for t in string[1:]), [way.end]]
            targets = sum(words, [])
            logp = self.gpt.logits(torch.tensor([way.start + targets[:-1]]))[0, -len(targets) :].log_softmax(-1)
            losses = -logp[range(len(targets)), targets]
            found.append(np.array([part.sum() for part in losses.split([len(word) for word in words])]))
            endings += logp[-1].exp()
        endings[way.first + sum(way.later, [])] = 0
        return found, int(endings.argmax())

    def misfit(self, nats: list[np.ndarray]) -> float:
        """Nats above the grammar's at the start, along the strings or at their end: whichever is most."""
        excess = [ours - true for ours, true in zip(nats, self.floor, strict=True)]
        return float(np.mean([(x[0], x.mean(), x[-1]) for x in excess], 0).max())

    @torch.no_grad()
    def starts(self, way: _Spelling, marks: list[int]) -> Iterator[list[int]]:
        """A few marks, and then pairs of marks, after which the model expects the first tokens of our strings."""
        prompts = torch.tensor(marks)[:, None]
        for _ in range(2):
            logp = self.gpt.logits(prompts)[:, -1].log_softmax(-1)  # (marks, vocab_size)
            losses = -logp[:, [way.first[string[0] - 1] for string in self.strings]].mean(1)
            fits = losses < _FITS + np.mean([x[0] for x in self.floor])
            yield from (prompts[k].tolist() for k in losses.argsort()[:3] if fits[k])
            prompts = torch.cat([prompts, torch.tensor(marks)[logp[:, marks].argmax(1), None]], 1)

    def rivals(self, g: cfg.Grammar, declared: Declared, ours: _Spelling) -> Iterator[_Spelling]:
        """The terminals plain and with spaces, each between the marks that the model itself would put round them."""
        ways = [ours]
        for space in (" ", "Ġ", "▁"):  # as tokenizers spell one
            spaced: list[Any] = [declared.tokens.get(space + x) for x in g.tokens]
            if None not in spaced:
                later = [[i] for i in spaced]
                ways += [ours._replace(first=spaced, later=later), ours._replace(later=later)]
            if space in declared.tokens:
                ways.append(ours._replace(later=[[declared.tokens[space], i] for i in ours.first]))

        size = self.gpt.config.vocab_size
        named: list[Any] = [*ours.start, *declared.starts, *declared.ends, *map(declared.tokens.get, "\nĊ")]
        marks = [
            i for i in (range(size) if size <= _SMALL else set(named) - {None}) if i < size and i not in ours.first
        ]
        for way in ways:
            for start in self.starts(way, marks):
                _, end = self.nats(way._replace(start=start))
                yield way._replace(start=start, end=end)


def loss(g: cfg.Grammar, gpt: Any, v: data.Vocabulary) -> float:
    """Nats a token, on a few valid strings."""
    return float(np.concatenate(_Trial(g, gpt).nats(_Spelling.of(v))[0]).mean())


def checked(g: cfg.Grammar, gpt: Any, declared: Declared, flags: Sequence[str], name: str) -> data.Vocabulary:
    """The declared ids, unless the model fits the grammar far better with others. Ids from --ids always stand.

    To fit is to be within one nat of the grammar. A general model fits with none.
    """
    v = table(g, declared, flags, gpt.config.vocab_size, name)
    trial = _Trial(g, gpt)
    best = _Spelling.of(v)
    nats, _ = trial.nats(best)
    to_beat = min(_FITS, trial.misfit(nats) - _FITS)
    for rival in trial.rivals(g, declared, best) if to_beat > 0 and not flags else ():
        its_nats, _ = trial.nats(rival)
        if trial.misfit(its_nats) < to_beat:
            best, nats = rival, its_nats
            to_beat = trial.misfit(nats) - _PLAINER  # the plainer ways come first

    found = data.Vocabulary(v.size, (best.end, *best.first), best.start[-1])
    pairs = [f"BOS={found.bos}", *map("{}={}".format, ["EOS", *g.tokens], found.ids)]
    shown = " ".join(pairs[:14]) + " ..." * (len(pairs) > 14)
    if best != _Spelling.of(found):
        spellings = {i: x for x, i in declared.tokens.items()}
        example = [*best.start, best.first[0], *best.later[0], *best.later[-1], best.end]
        tokens = " ".join(repr(spellings.get(i, i)) for i in example)
        raise configurator.Mistake(
            f"{name} was trained on strings such as {tokens}, but here a string has one id before it and one for each "
            f"terminal. Score its own samples with sample.py --input, or fine-tune it with --ids {' '.join(pairs[:2])}"
        )
    ours, floor = np.concatenate(nats).mean(), np.concatenate(trial.floor).mean()
    guessing = np.log(len(g.columns))
    if declared.is_assumed and not flags and ours > guessing:
        raise configurator.Mistake(
            f"{name} has no meta.pkl, and with the ids {shown} its loss is {ours:.3f} nats a token, where guessing has "
            f"{guessing:.3f}: give the ids that it was trained on, as in --ids BOS=4 EOS=5 {g.tokens[0]}=0, or --tokenizer gpt2"
        )
    if found != v:
        console.say(f"note: {name} fits {g.name} with other ids than its files give, so those are used")
    console.say(f"ids: {shown}. On valid strings its loss is {ours:.3f} nats a token, and the grammar's {floor:.3f}")
    return found
