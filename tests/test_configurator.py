"""test_interface.py has the command line as a whole."""

import pytest

import configurator
import train


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="a bug"):
        configurator.run(train.Settings, lambda _: int("a bug"), [])
