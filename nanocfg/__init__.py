"""nanoCFG. `from nanocfg import model, data` works alike in a checkout and installed, for scripts and modules both."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import attention, cfg, configurator, exact, model, probe, sample, train  # noqa: F401

ROOT = Path(__file__).resolve().parent  # of the scripts, config/, grammars/ and pretrained/


def _is_ours(name: str) -> bool:
    """Whether a plain `import name` gives our script of that name."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = getattr(PathFinder.find_spec(name), "origin", None)
    return file is not None and Path(file).resolve() == (ROOT / f"{name}.py").resolve()


class _Scripts(MetaPathFinder, Loader):
    """Makes nanocfg.model the very module that `import model` gives. A second copy would have classes of its own."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        if package == __name__ and _is_ours("cfg") and _is_ours(name):
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.rpartition(".")[2])


if not (ROOT / "cfg.py").exists():  # a wheel has the scripts in this folder, and a checkout one folder up
    ROOT = ROOT.parent
    __path__.append(str(ROOT))
    sys.meta_path.insert(0, _Scripts())
