"""Who owns what in a run's folder. A command moves or replaces only files that nanoCFG wrote.

An *owner* is training, a stage, or a comparison. Each lists its files in a record, .nanocfg/OWNER.json.
What is replaced by something else goes to earlier/, and nothing there is ever deleted.
"""

import filecmp
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nanocfg import configurator, console

_RECORDS = ".nanocfg"
_FIGURES = (".png", ".pdf", ".svg")

# ----------------------------------------------------------------------------------------- records

# What version 0.1 wrote, which kept no records. A name without a suffix is a figure, and + stands for the owner.
_UNRECORDED = {
    "sample": "+ +_marginals +_string +_snapshots +_length +_depth +_errors.jsonl +_strings.jsonl",
    "probe": "+ +_margin +_layers +_snapshots",
    "probe_belief": "+ +_simplex +_snapshots",
    "probe_ending": "+ +_simplex +_snapshots",
    "attention": "+ +_distance +_heads +_string +_interventions +_silencing",
    "patch": "+",
    "robust": "+ +_gamma",
    "implicit": "+",
}
_COMPARED = "+_runs.csv +_compare.csv +_compare +_sweep +_compare_log +_compare_length +_compare_depth"


def _begins(path: Path, start: bytes) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(start)) in (start, b"")


def _unrecorded(folder: Path) -> dict[str, list[str]]:
    """The records that version 0.1 would have kept. An owner was here if its main file begins as ours do."""
    words = {}
    for stage, others in _UNRECORDED.items():
        if _begins(folder / f"{stage}.json", b'{"settings": '):
            words[stage] = f"+.json +.csv +.txt {others}".replace("+", stage).split()
        if _begins(folder / f"{stage}_runs.csv", b"run,grammar,variant"):
            words[f"{stage}_compare"] = _COMPARED.replace("+", stage).split()
    if _begins(folder / "grammar_ids.json", b'{"bos": '):
        words["export"] = ["grammar_ids.json", "config.json", "generation_config.json", "model.safetensors"]
    if _begins(folder / "log.jsonl", b'{"step": '):
        snapshots = [path.name for path in folder.glob("snapshots/*") if re.fullmatch(r"step\d+\.pt", path.name)]
        words["train"] = ["log.jsonl", "log", "with_bags.cfg", *(f"snapshots/{name}" for name in snapshots)]
    for names in words.values():
        names += [name + suffix for name in names if "." not in name for suffix in _FIGURES]
    return {owner: [name for name in names if "." in name] for owner, names in words.items()}


def _records(folder: Path) -> dict[str, list[str]]:
    """owner -> those of its files that are still there."""
    found = _unrecorded(folder)
    if (folder / _RECORDS).is_dir():
        found = {path.stem: json.loads(path.read_bytes()) for path in (folder / _RECORDS).glob("*.json")}

    def is_here(name: str) -> bool:  # a record may come with someone else's run, so it must not reach outside
        return (folder / name).is_file() and (folder / name).parent.resolve().is_relative_to(folder.resolve())

    return {owner: list(filter(is_here, names)) for owner, names in found.items()}


def _record(folder: Path, owner: str, names: Iterable[str]) -> None:
    records = {} if (folder / _RECORDS).is_dir() else _records(folder)
    records[owner] = sorted(set(names))
    for whose, listed in records.items():
        write(folder / _RECORDS / f"{whose}.json", json.dumps(listed).encode())


def owned(folder: Path, owner: str) -> list[str]:
    return _records(folder).get(owner, [])


def adopt(folder: Path, owner: str, name: str) -> None:
    """Record a file as the owner's."""
    _record(folder, owner, [*owned(folder, owner), name])


# ----------------------------------------------------------------------------------------- writing


def write(path: Path, contents: bytes | memoryview) -> None:
    """Write the whole file or none of it: whatever happens, an older one stays good."""
    path.parent.mkdir(parents=True, exist_ok=True)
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


def require_room(folder: Path, owner: str, names: Iterable[str]) -> None:
    """Refuse a folder that cannot be written, or in which one of these names is somebody else's file."""
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
    except OSError as error:
        raise configurator.Mistake(f"cannot write to {folder} ({error.strerror}): give another --out_dir") from None
    for name in set(names) - set(owned(folder, owner)):
        if (folder / name).exists():
            raise configurator.Mistake(f"{folder / name} is not a file of ours: move it, or give another --out_dir")


def claim(folder: Path, owner: str, name: str) -> Path:
    """The path of a file that the owner is about to write."""
    if name not in owned(folder, owner):
        require_room(folder, owner, [name])
        adopt(folder, owner, name)
    return folder / name


@contextmanager
def replacing(folder: Path, owner: str) -> Iterator[Path]:
    """Yields an empty folder to fill. If that succeeds, its files replace all of the owner's older ones."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{owner}.", folder) as temporary:
        new = Path(temporary)
        yield new
        names = [path.name for path in new.iterdir()]
        try:
            require_room(folder, owner, names)
        except configurator.Mistake as error:
            kept = set_aside(new, names, vacant(folder, f"unplaced_{owner}"))
            raise configurator.Mistake(f"{error}. The new results are in {kept}") from None

        # The old files are kept, unless the new ones say just the same. Figures follow from the rest.
        old = owned(folder, owner)
        texts = [name for name in old if not name.endswith(_FIGURES)]
        if filecmp.cmpfiles(folder, new, texts, shallow=False)[0] != texts or set(old) - set(names):
            console.say(f"the earlier results are now in {set_aside(folder, old, vacant(folder, owner))}")
        _record(folder, owner, names)
        for name in names:
            (new / name).replace(folder / name)


# ---------------------------------------------------------------------------------------- earlier/


def vacant(folder: Path, stem: str) -> Path:
    """A place in earlier/ that is not taken: run1, or else run2, and so on."""
    number = 1
    while (folder / "earlier" / f"{stem}{number}").exists():
        number += 1
    return folder / "earlier" / f"{stem}{number}"


def set_aside(folder: Path, names: Iterable[str], target: Path) -> Path:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).replace(target / name)
    return target


def retire(folder: Path) -> None:
    """Before a new run: send the old one to earlier/, with all its results."""
    places = [folder]
    if owned(folder, "train"):  # results may also lie one folder down, unless that holds a run of its own
        places += [path for path in folder.iterdir() if path.is_dir() and not (path / "ckpt.pt").exists()]

    target = vacant(folder, "run")
    for place in places:
        moved = target / place.relative_to(folder)
        for owner, names in _records(place).items():
            if names:
                _record(moved, owner, names)
                _record(place, owner, names)  # which keeps an unrecorded folder's other owners known
                set_aside(place, names, moved)
                _record(place, owner, [])
    if target.exists():
        size = sum(path.stat().st_size for path in target.parent.rglob("*"))
        console.say(f"the old run is now in {target}; {target.parent} holds {size / 1e6:,.1f} MB, for you to delete")
