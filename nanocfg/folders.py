"""A run's folder. No file is ever lost: one that is in the way goes to earlier/, which only the user empties.

`cfg.replacing` is that rule. Here is what goes together: a stage's results, which its JSON lists, and a whole run.
"""

import contextlib
import glob
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nanocfg import cfg, configurator, console

_OF_A_RUN = ("ckpt.pt", "log.jsonl", "log.png", "log.pdf", "log.svg", "with_bags.cfg")


def require_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    except OSError as error:
        raise configurator.Mistake(f"cannot write to {folder} ({error.strerror}): give another --out_dir") from None


def write_in_place(path: Path, contents: bytes | memoryview) -> None:
    """For a run's own checkpoint and log. It writes the whole file or none of it, so the older one stays good."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # by a command that was killed
        left.unlink()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: {error.strerror}. What it held is intact") from None


# ------------------------------------------------------------------------------- a stage's results


def _results(record: Path) -> list[str]:
    """The files that a stage's JSON lists, itself included. Any other file lists none."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(record, "rb") as file:
        if file.read(14) == b'{"settings": {':
            contents = json.loads(record.read_bytes())
            own_stem = [record.stem + suffix for suffix in (".txt", ".csv", ".png", ".pdf", ".svg")]
            names = [record.name, *contents.get("files", own_stem)]  # before version 0.3 there was no list
            if "ckpt" in contents["settings"]:
                return [name for name in names if Path(name).name == name and record.with_name(name).is_file()]
    return []


def _all_results(folder: Path) -> list[str]:
    return [name for record in folder.glob("*.json") for name in _results(record)]


@contextlib.contextmanager
def results(folder: Path, stage: str, contents: dict[str, object]) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then replace the stage's older ones, with a JSON of `contents` and their list."""
    with cfg.replacing(folder, stage, _results(folder / f"{stage}.json")) as new:
        yield new
        listed = contents | {"files": sorted(path.name for path in new.iterdir())}
        (new / f"{stage}.json").write_text(json.dumps(listed, ensure_ascii=False) + "\n", encoding="utf-8")


# ------------------------------------------------------------------------------------- a whole run


def retire(folder: Path, snapshots: Sequence[Path], has_copy_of_model: bool) -> None:
    """Before a new run: send the old one to earlier/, with these snapshots and all its results."""
    names = [name for name in _OF_A_RUN if (folder / name).is_file()] + _all_results(folder)
    if has_copy_of_model:
        names.append("model.py")
    names += [f"snapshots/{path.name}" for path in snapshots]
    if snapshots:
        names += [f"snapshots/{name}" for name in _all_results(folder / "snapshots")]
    for path in [*folder.glob("on_*"), folder / "hf"]:
        if not path.is_symlink() and (_all_results(path) or (path / "grammar_ids.json").is_file()):
            names.append(path.name)
    if names:
        kept = cfg.set_aside(folder, names, "run")
        size = sum(path.stat().st_size for path in kept.parent.rglob("*") if path.is_file())
        console.say(f"the old run is now in {kept}; {kept.parent} holds {size / 1e6:,.1f} MB, for you to delete")
