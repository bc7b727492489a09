import pytest
import torch

import train

torch.set_num_threads(1)  # the models here are too small to share out


@pytest.fixture(autouse=True)
def no_trace_at_home(tmp_path_factory, monkeypatch):
    """The files that were given to --model are remembered in a cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def no_pixels(monkeypatch):
    """Laying a figure out takes most of a small stage's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A short real run on a small layered grammar."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "small.cfg").write_text(
        "S -> A B | B A A\nA -> C D | D C C\nB -> D D | C D C\nC -> a b | c a\nD -> b c | c b a\n"
    )
    settings = "config/canon.py --n_layer 2 --n_embd 32 --max_iters 400 --eval_interval 200 --snapshot_interval 200 --dtype float32"
    train.main(["--grammar", str(folder / "small.cfg"), "--out_dir", str(folder), *settings.split()])
    return folder
