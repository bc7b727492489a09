"""Tables, CSV and figures."""

import numpy as np
import pytest

import cfg
import exact
import plot
import report


def test_long_words_in_a_tree_do_not_overlap(tmp_path):
    g = cfg.parse(
        "Sentence -> NounPhrase VerbPhrase\nNounPhrase -> Determiner CommonNoun\nVerbPhrase -> TransitiveVerb NounPhrase\n"
        "Determiner -> 'the'\nCommonNoun -> 'electroencephalographer'\nTransitiveVerb -> 'misunderstood'"
    )
    (tree,) = exact.parse(g, cfg.sample(g, 1))
    with plot.page(tmp_path / "tree.png", "title", (1, 1), (3, 1)) as ((ax,),):
        plot.tree(ax, ["Text", tree, tree, tree], g.decode(cfg.sample(g, 1)[0]).split() * 3)
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) == 43 and not any(a.overlaps(b) for k, a in enumerate(boxes) for b in boxes[:k])


def test_a_tidy_table_has_every_column_and_runs_no_formula(tmp_path):
    report.write_tidy(tmp_path / "t.csv", [{"value": -1.5, "of": "=1+1"}, {"level": 2, "value": np.nan}])
    assert (tmp_path / "t.csv").read_text().split() == ["of,level,value", "'=1+1,,-1.5", ",2,"]


def test_text_stays_text_in_a_vector_figure(tmp_path):
    for name in ("a.svg", "a.pdf"):
        with report.page(tmp_path / name, "costs $5 or $6", (1, 1), (2, 2)):
            pass
    assert ">costs $5 or $6<" in (tmp_path / "a.svg").read_text()
    pdf = (tmp_path / "a.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize("ends", [(0.21, 0.27), (0.11, 0.9), (0.003, 0.4), (1e-5, 1)])
def test_a_logarithmic_axis_has_labels_however_short_it_is(ends, tmp_path):
    with report.page(tmp_path / "a.svg", "", (1, 1), (2, 2)) as ((ax,),):
        ax.plot(ends)
        report.log_scale(ax, "y")
    low, high = ax.get_ylim()
    assert sum(low <= tick <= high for tick in ax.get_yticks()) >= 2


def test_a_signed_scale_is_centred_on_zero():
    scale = report.centred(np.array([-5.9, 3.3, np.nan]))
    assert (scale["vmin"], scale["vmax"]) == (-5.9, 5.9)


def test_missing_glyphs_get_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="shows boxes for 犬 猫") as caught:
        with report.page(tmp_path / "x.png", "猫 and 犬", (1, 1), (2, 2)):
            pass
    assert len(caught) == 1
