"""Grammars from bracketed trees."""

import helpers
import nltk
import pytest
from test_formats import FILES, induced

import cfg
import exact


def test_induce(tmp_path, capsys):
    def induce(*flags):
        cfg.main(["induce", "--input", str(tmp_path / "trees"), *flags])
        return cfg.parse(capsys.readouterr().out)

    (tmp_path / "trees").write_text(
        "( (S (NP-SBJ-1 (PRP$ my) (# #)) (, ,)\n (VP (-LRB- -LRB-) (NP (-NONE- *T*)) ('' \"))) )\n"
        + "(ROOT (S (NP=2 (NN it's))))" * 2
    )
    expected = "ROOT -> S\nS -> NP ',' VP [1] | NP [2]\nNP -> 'PRP$' '#' [1] | 'NN' [2]\nVP -> '-LRB-' \"''\""
    assert induce() == cfg.parse(expected)
    assert induce("--min_count", "2") == cfg.parse("ROOT -> S\nS -> NP\nNP -> 'NN'")
    g = induce("--words", "true")
    assert cfg.valid(g, [g.encode('my # , -LRB- "'), g.encode("it's")]).all()
    (tmp_path / "trees").write_text("(S (NN a))\n(S (NN b)")
    assert "trees:2: this tree is never closed" in helpers.refusal(cfg.main, "induce", "--input", tmp_path / "trees")


@pytest.mark.slow
def test_a_real_treebank_accepts_its_own_sentences(capsys):
    files = sorted(helpers.outside("treebank").glob("*.ptb"))
    cfg.main(["induce", "--input", *map(str, files)])
    g = cfg.parse(capsys.readouterr().out)
    trees = [tree for path in files[:4] for tree in nltk.Tree.fromstring(f"(ALL {path.read_text('utf-8')})")]
    assert len(g.nonterminals) == 25 and g.arity.max() == 12
    assert cfg.valid(g, [g.encode(" ".join(tag for _, tag in tree.pos())) for tree in trees]).all()


def test_our_own_parses_give_the_grammar_back(tmp_path, capsys):
    g = cfg.parse("S -> '(' S ')' S [1] | ε [3]")
    (tmp_path / "g").write_text(cfg.to_text(g))
    (tmp_path / "x").write_text("\n".join(map(g.decode, cfg.sample(g, 3000))) + "\n)", "utf-8")
    exact.main(["parse", "--grammar", str(tmp_path / "g"), "--input", str(tmp_path / "x")])
    assert induced(capsys.readouterr().out, True).rules["S"] == pytest.approx(g.rules["S"], abs=0.02)


@pytest.mark.filterwarnings("ignore:.*has no word")
@pytest.mark.parametrize(
    ("trees", "words", "rules"),
    [
        ("/~*\nowls (hoot\n*~/\n<S ID=1>\n(())\n( (CODE (SYM A1)) )\n(S (N owls))", False, "S -> 'N'"),
        ("(S (NNP New York) (V is))", False, "S -> 'NNP' 'V'"),
        ("(S (NNP New York) (V is))", True, "S -> NNP V\nNNP -> 'New' 'York'\nV -> 'is'"),
        ("(S (N (big) (owls)) (V hoot) (NP))", True, "S -> N V\nN -> 'big' 'owls'\nV -> 'hoot'"),
        ("(S (N (barn owls)) (V (hoot)))", True, "S -> N V\nN -> 'barn' 'owls'\nV -> 'hoot'"),
        ("(S (NP-SBJ (*)) (VP (V (go)) (NP (SYM (*)))))", False, "S -> VP\nVP -> 'V' NP\nNP -> 'SYM'"),
        ("(S (NP (*)) (V go)) (S (NP (N owls)) (V go))", False, "S -> 'V' | NP 'V'\nNP -> 'N'"),
        (r"(S (L \() (W a\)b))", True, "S -> L W\nL -> '('\nW -> 'a)b'"),
        (r"(S (SYM \) (ID x) (CD 0) (NFP *))", False, "S -> 'SYM' 'ID' 'CD' 'NFP'"),
        ("( (CODE <P_1>)) ( (CP (C 0) (NP *T*-1) (NUM 0) (X *)) (ID A,1))", False, "CP -> 'NUM'"),
    ],
)
def test_shapes_of_trees(trees, words, rules):
    assert induced(trees, words) == cfg.parse(f"ROOT -> {rules.split()[0]}\n{rules}")


def test_induce_says_what_it_found(capsys):
    cfg.main(["induce", "--input", str(FILES / "tree_id_trace.psd")])
    assert capsys.readouterr().err.splitlines() == [
        "3 trees give 5 rules, 3 nonterminals and 2 terminals",
        "commonest: N (3), VB (3)",
        "rarest: VB (3), N (3)",
        "dropped: ID (3), trace (1)",
    ]
    cfg.main(["induce", "--input", str(FILES / "tree_id_trace.psd"), str(FILES / "tree_id_trace.psd"), "--words"])
    assert "owls (2)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trees", "stranger"),
    [
        ("(S (N owls) (V hoot)) (S (N (barn owls)) (V hoot))", "barn"),
        ("(S (NP (N owls)) (V hoot)) (S (NP elk) (V rest))", "NP"),
        ("".join(f"(S (W{k} x))" for k in range(60)), "W0"),
    ],
)
def test_terminals_that_do_not_look_like_tags(trees, stranger, tmp_path):
    (tmp_path / "trees").write_text(trees)
    with pytest.warns(UserWarning, match=f"do not look like tags.* {stranger}"):
        cfg.main(["induce", "--input", str(tmp_path / "trees")])
