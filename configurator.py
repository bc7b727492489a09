"""Settings for a stage: a dataclass's defaults, then config files, then flags.

    python STAGE.py [config/x.py ...] [--key=value | --key value ...]

A config file is Python that assigns settings. `extends = "other.py"` reads a file beside it first.
"""

import dataclasses
import difflib
import inspect
import io
import math
import os
import re
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

S = TypeVar("S")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.4)
    return f"unknown {kind} {name!r}: " + (f"did you mean {nearest[0]!r}?" if nearest else "see --help")


def convert(value: Any, kind: Any) -> Any:
    """Turn a flag's text, or a config file's value, into the annotated type."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # X | None
        return None if str(value).lower() == "none" else convert(value, options[0])
    if origin is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        if options[0] is not str:  # a path may hold a comma; a number may not
            values = [part for v in values for part in re.findall(r"[^\s,()\[\]]+", str(v))]
        return tuple(convert(v, options[0]) for v in values)
    if origin is Literal:
        if str(value).lower() not in options:
            raise ValueError(f"expected one of {', '.join(options)}, got {value!r}")
        return str(value).lower()
    if kind is bool:
        if str(value).lower() not in BOOLEANS:
            raise ValueError(f"expected true or false, got {value!r}")
        return BOOLEANS[str(value).lower()]
    if kind is str:
        if not isinstance(value, str | Path | int | float):
            raise ValueError(f"expected text, got {value!r}")
        return str(value)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(f"expected {'a whole number' if kind is int else 'a number'}, got {value!r}")
    return int(value) if kind is int and str(value).isdecimal() else kind(number)


def read_config(path: Path, parents: tuple[Path, ...] = ()) -> list[tuple[str, str, Any]]:
    """A config file's assignments, as (where, key, value)."""
    shipped = Path(__file__).parent / path  # an installed package carries config/ with it
    path = shipped if not path.exists() and shipped.exists() else path
    if not path.is_file():
        raise ValueError(f"no config file {str(path)!r}: settings are given as --key value")
    if path.resolve() in parents:
        raise ValueError(f"{path}: the file extends itself")
    scope: dict[str, Any] = {"__file__": str(path)}
    try:
        exec(compile(path.read_bytes(), path, "exec"), scope)
    except Exception as error:
        raise ValueError(f"{path}: {type(error).__name__}: {error}") from None
    base = scope.pop("extends", None)
    found = read_config(path.parent / str(base), (*parents, path.resolve())) if base else []
    return found + [
        (f"{path}: ", key, value)
        for key, value in scope.items()
        if not key.startswith("_") and not inspect.ismodule(value) and not callable(value)
    ]


def describe(cls: type) -> str:
    """The text of --help: the stage's docstring, then each setting with its default and comment."""
    comments = dict(re.findall(r"^    (\w+): .*?  # ([^\n]*)", inspect.getsource(cls), re.M | re.S))
    kinds = typing.get_type_hints(cls)
    lines = [inspect.getdoc(sys.modules[cls.__module__]) or "", "", "Settings, with their defaults:"]
    for field in dataclasses.fields(cls):
        kind, default = kinds[field.name], field.default
        choices = f" ({' | '.join(typing.get_args(kind))})" if typing.get_origin(kind) is Literal else ""
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        lines.append(f"  {f'--{field.name} {shown}':34} {comments.get(field.name, '')}{choices}")
    return "\n".join(lines)


def parse(cls: type[S], argv: Sequence[str]) -> S:
    """Build the settings from a command line. A mistake raises ValueError."""
    if "--help" in argv or "-h" in argv:
        print(describe(cls))
        raise SystemExit(0)
    kinds = typing.get_type_hints(cls)
    files: list[tuple[str, str, Any]] = []
    flags: list[tuple[str, str, Any]] = []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            if not word.endswith(".py"):
                raise ValueError(f"unexpected {word!r}: give config files as x.py and settings as --key value")
            files += read_config(Path(word))
            continue
        key, equals, text = word[2:].partition("=")
        key = key.replace("-", "_")
        if key not in kinds:
            raise ValueError(unknown("setting", key, kinds))
        many = typing.get_origin(kinds[key]) is tuple
        values = [text] if equals else []
        while words and not words[0].startswith("--") and not words[0].endswith(".py") and (many or not values):
            values.append(words.pop(0))
        if not values and kinds[key] is not bool:
            raise ValueError(f"--{key} needs a value")
        flags.append(("--", key, values if many else values[0] if values else True))
    settings = {}
    for where, key, value in files + flags:
        if key not in kinds:
            raise ValueError(where + unknown("setting", key, kinds))
        try:
            settings[key] = convert(value, kinds[key])
        except ValueError as error:
            raise ValueError(f"{where}{key}: {error}") from None
    return cls(**settings)


def require(settings: object, keys: str, low: float, high: float = math.inf) -> None:
    """Refuse settings, named in `keys` with spaces between, that lie outside low..high."""
    for key in keys.split():
        value = getattr(settings, key)
        for number in value if isinstance(value, tuple) else [value]:
            if number is not None and not low <= number <= high:
                bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
                raise ValueError(f"--{key} must be {bounds}, got {number}")


def run(
    cls: type[S], job: Callable[[S], object] | Mapping[str, Callable[[S], object]], argv: Sequence[str] | None
) -> None:
    """Run a stage, or the command that its first word names. A user's mistake ends in one line.

    Mistakes are ValueError and OSError throughout the project. NANOCFG_DEBUG=1 shows their tracebacks.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are often sent to a file that we must read back
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        if isinstance(job, Mapping):
            if "--help" in words or "-h" in words:
                parse(cls, words)
            if not words or words[0] not in job:
                raise ValueError(f"the first word must be a command: {', '.join(job)}")
            job = job[words.pop(0)]
        job(parse(cls, words))
        sys.stdout.flush()
    except BrokenPipeError:  # as in `cfg.py sample | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (ValueError, OSError) as error:
        if os.environ.get("NANOCFG_DEBUG"):
            raise
        raise SystemExit("error: " + " ".join(str(error).splitlines())) from None
