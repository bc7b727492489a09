"""Tables, CSV and figures."""

import csv

import numpy as np
import pytest

import cfg
from nanocfg.analysis import figures, one_string, tables
from nanocfg.analysis.tables import Row, Table


def test_long_words_in_a_tree_do_not_overlap(tmp_path):
    g = cfg.parse(
        "Text -> Sentence Sentence Sentence\nSentence -> NounPhrase VerbPhrase\nNounPhrase -> Determiner CommonNoun\nVerbPhrase -> TransitiveVerb NounPhrase\n"
        "Determiner -> 'the'\nCommonNoun -> 'electroencephalographer'\nTransitiveVerb -> 'misunderstood'"
    )
    with figures.Page(tmp_path / "tree.png", "title").grid((1, 1), (3, 1)) as ((ax,),):
        one_string.draw_tree(ax, g, cfg.sample(g, 1)[0])
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) == 43 and not any(a.overlaps(b) for k, a in enumerate(boxes) for b in boxes[:k])


def test_a_tidy_table_has_every_column_and_runs_no_formula(tmp_path):
    tables.write_csv(tmp_path / "t.csv", [{"value": -1.5, "case": "=1+1"}, {"level": 2, "value": np.nan}])
    first, second = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert list(first) == tables.COLUMNS
    assert (first["case"], first["value"], second["level"], second["value"]) == ("'=1+1", "-1.5", "2", "")


ROWS = tables.grid("m", [[0.5, 0.25], [0.1, 0.2]], [[0.01] * 2] * 2, who=["model", "untrained"], level=[2, 3], layer=4)


def test_a_table_names_what_differs_and_runs_from_the_leaves_up():
    assert Table("m", [*ROWS, Row("m", 1.0, who="paper", level=2, low=0.9, high=1)], "%", 0).cells() == [
        ["m, %", "NT3", "NT2"],
        ["layer 4", "25 ± 1", "50 ± 1"],
        ["layer 4, untrained", "20 ± 1", "10 ± 1"],
        ["paper", "-", "100 (90 to 100)"],
    ]


def test_a_figure_has_the_order_and_the_unit_of_its_table(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, _, **__: drawn.append(figure.axes[0]))
    figures.points(figures.Page(tmp_path / "a.png", ""), [Table("m", ROWS, "%")])
    (ax,) = drawn
    assert [label.get_text() for label in ax.get_xticklabels()] == ["NT3", "NT2"]
    points, _, (bars,) = ax.containers[0]
    assert dict(zip(np.round(points.get_xdata()), points.get_ydata(), strict=True)) == {1: 50, 0: 25}
    assert [list(bar[:, 1]) for bar in bars.get_segments()] == [[49, 51], [24, 26]]


def test_a_run_has_one_colour_in_every_panel_and_in_the_legend(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, _, **__: drawn.append(figure))
    panels = [
        Table(case, [Row("m", 0.0, case=case, level=2, run=run) for run in runs], "%")
        for case, runs in (("clean", "ab"), ("corrupted", "ba"))
    ]
    figures.points(figures.Page(tmp_path / "a.png", ""), panels)
    first, second = ({x.get_label(): x[0].get_color() for x in ax.containers} for ax in drawn[0].axes)
    assert first == second and first["a"] != first["b"]
    assert -0.01 < drawn[0].axes[0].get_ylim()[0] <= 0  # a share is not drawn below 0


def test_text_stays_text_in_a_vector_figure(tmp_path):
    for name in ("a.svg", "a.pdf"):
        with figures.Page(tmp_path / name, "costs $5 or $6").grid((1, 1), (2, 2)):
            pass
    assert ">costs $5 or $6<" in (tmp_path / "a.svg").read_text()
    pdf = (tmp_path / "a.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize("ends", [(0.21, 0.27), (0.11, 0.9), (0.003, 0.4), (1e-5, 1)])
def test_a_logarithmic_axis_has_labels_however_short_it_is(ends, tmp_path):
    with figures.Page(tmp_path / "a.svg", "").grid((1, 1), (2, 2)) as ((ax,),):
        ax.plot(ends)
        figures.log_scale(ax, "y")
    low, high = ax.get_ylim()
    assert sum(low <= tick <= high for tick in ax.get_yticks()) >= 2


def test_a_signed_scale_is_centred_on_zero():
    scale = figures.centred(np.array([-5.9, 3.3, np.nan]))
    assert (scale["vmin"], scale["vmax"]) == (-5.9, 5.9)
