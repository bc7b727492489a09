"""Figures and messages."""

import pytest

import report


def test_missing_glyphs_get_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="shows boxes for 犬 猫") as caught:
        with report.page(tmp_path / "x.png", "猫 and 犬", (1, 1), (2, 2)):
            pass
    assert len(caught) == 1
