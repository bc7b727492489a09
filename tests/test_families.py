"""Random grammars, and bags of tokens."""

import math

import helpers
import numpy as np
import pytest

import cfg
from nanocfg.grammar import families


@pytest.mark.parametrize(
    ("sizes", "degrees", "lengths", "distinct"),
    [
        ((1, 3, 3, 3), (2,), (2, 3), True),
        ((1, 3, 9, 27, 81, 27, 9), (3,), (2, 3), False),
        ((1, *[4] * 7), (2, 3), (1, 2), False),
    ],
)
def test_random_grammars(sizes, degrees, lengths, distinct):
    g = cfg.Grammar(families.layered(sizes, degrees, lengths, True, distinct, 5))
    assert g.layered and tuple(np.bincount(g.level)[1:]) == sizes and set(g.arity) == set(lengths)
    assert {len(sides) for sides in g.rules.values()} <= set(degrees) and len(set(map(tuple, g.rhs))) == len(g.rhs)
    assert not distinct or all(len(set(rhs)) == len(rhs) for rhs in g.rhs)
    assert cfg.valid(g, cfg.sample(g, 5)).all()


def test_impossible_random_grammars_are_refused():
    assert "distinct right sides" in helpers.refusal(cfg.main, *"random --sizes 1 3 1 --degrees 2".split())
    assert "cannot use all" in helpers.refusal(cfg.main, *"random --sizes 1 30 3".split())


def test_bags_from_a_file(tmp_path, capsys):
    (tmp_path / "bags").write_text("# animals\r\n1: cat, dog\r\n2: dog don't\r\n\r\n3: =owl", encoding="utf-8-sig")
    cfg.main(["bags", "--bags", str(tmp_path / "bags"), "--bag_weights", "rank"])
    assert cfg.parse(capsys.readouterr().out).bags == {
        "1": {"cat": 2 / 3, "dog": 1 / 3},
        "2": {"dog": 2 / 3, "don't": 1 / 3},
        "3": {"=owl": 1},
    }
    (tmp_path / "bags").write_text("1: cat\n2: dog")
    assert "'3' has no bag" in helpers.refusal(cfg.main, "bags", "--bags", tmp_path / "bags")


def test_the_random_hierarchy_model(capsys):
    cfg.main("random --rhm 8 3 2 3".split())
    g = cfg.parse(capsys.readouterr().out)
    sides = [rhs for a in list(g.rules)[1:] for rhs in g.rules[a]]
    assert len(sides) == len(set(sides)) == 8 * 3 * 3 and g.layered and g.length_range == (8, 8)
    assert cfg.log2p(g, cfg.sample(g, 50)) == pytest.approx(-math.log2(8 * 3**7))  # unambiguous and uniform
    assert "m <= v^(s - 1)" in helpers.refusal(cfg.main, *"random --rhm 4 5 2 2".split())


@pytest.mark.parametrize(
    "words", ["['cat', 'dog']", "[cat, dog]", "{cat dog}", "cat; dog", "cat 70% dog 30%", "( cat | dog )"]
)
def test_the_punctuation_of_a_list_is_no_part_of_a_token(words, tmp_path, capsys):
    (tmp_path / "bags").write_text(f"1: {words}\n2: b\n3: c")
    assert "may be no token" in helpers.refusal(cfg.main, "bags", "--bags", tmp_path / "bags")
    (tmp_path / "bags").write_text("1: ( [ { ;\n2: b\n3: c")
    cfg.main(["bags", "--bags", str(tmp_path / "bags")])
    assert list(cfg.parse(capsys.readouterr().out).bags["1"]) == list("([{;")
