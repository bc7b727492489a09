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
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NewType, TypeVar

S = TypeVar("S")
Text = NewType("Text", str)  # the type of a setting that holds tokens, where "none" is a word like any other
_Assignment = tuple[str, str, Any]  # (where it was made, key, value)
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Mistake(ValueError):
    """A user's mistake. Its message gives the cause and the cure, and a command shows nothing else.

    A file that must work alone has an error class of its own, with the same mark.
    """

    is_mistake = True


def _unknown(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    advice = f"did you mean {nearest[0]!r}?" if nearest else "see --help"
    return f"unknown setting {name!r}: {advice}"


def _number(value: Any, kind: type) -> Any:
    if kind is int and str(value).isdecimal():  # exact, however long
        return int(value)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if kind is int and not number.is_integer():
        raise Mistake(f"expected a whole number, got {value!r}")
    if not math.isfinite(number):
        raise Mistake(f"expected a number, got {value!r}")
    return kind(number)


def convert(value: Any, kind: Any) -> Any:
    """Turn a flag's text, or a config file's value, into the annotated type."""
    origin = typing.get_origin(kind)
    options = typing.get_args(kind)
    word = str(value).lower()
    if origin in (types.UnionType, typing.Union):  # X | None
        is_none = value is None if options[0] is Text else word == "none"
        return None if is_none else convert(value, options[0])
    if origin is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        if options[0] is not str:  # a path may hold a comma; a number may not
            values = [part for v in values for part in re.findall(r"[^\s,()\[\]]+", str(v))]
        return tuple(dict.fromkeys(convert(v, options[0]) for v in values))  # a repeat would be counted twice
    if origin is Literal:
        for option in options:
            if word == option.lower():
                return option
        raise Mistake(f"expected one of {', '.join(options)}, got {value!r}")
    if kind is bool:
        if word not in BOOLEANS:
            raise Mistake(f"expected true or false, got {value!r}")
        return BOOLEANS[word]
    if kind in (str, Text):
        if not isinstance(value, str | Path | int | float):
            raise Mistake(f"expected text, got {value!r}")
        return str(value)
    return _number(value, kind)


def read_config(path: Path, parents: tuple[Path, ...] = ()) -> list[_Assignment]:
    """A config file's assignments, after those of the file that it extends."""
    shipped = Path(__file__).parent / path  # an installed package carries config/ with it
    if not path.exists() and shipped.exists():
        path = shipped
    if not path.is_file():
        raise Mistake(f"no config file {str(path)!r}: settings are given as --key value")
    if path.resolve() in parents:
        raise Mistake(f"{path}: the file extends itself")

    scope: dict[str, Any] = {"__file__": str(path)}
    try:
        exec(compile(path.read_bytes(), path, "exec"), scope)
    except Exception as error:
        raise Mistake(f"{path}: {type(error).__name__}: {error}") from None

    base = scope.pop("extends", None)
    found = read_config(path.parent / str(base), (*parents, path.resolve())) if base else []
    for key, value in scope.items():
        if not key.startswith("_") and not inspect.ismodule(value) and not callable(value):
            found.append((f"{path}: ", key, value))
    return found


def describe(cls: type) -> str:
    """The text of --help: the stage's docstring, then each setting with its default and comment, under its heading."""
    kinds = typing.get_type_hints(cls)
    lines = [inspect.getdoc(sys.modules[cls.__module__]) or "", "", "Settings, with their defaults:"]
    source = "".join(inspect.getsource(part) for part in cls.__mro__[:-1] if "_added" not in vars(part))
    source += "".join(f"    {key}: x  # of the model's own config\n" for key in getattr(cls, "_added", ()))
    listed = set()
    for heading, key, comment in re.findall(r"^    (?:# (.*)|(\w+): .*?  # (.*))", source, re.M):
        if heading:
            lines += ["", heading]
        elif key not in listed:  # a stage may give a shared setting a default of its own
            listed.add(key)
            default = getattr(cls, key)
            if isinstance(default, tuple):
                default = " ".join(map(str, default))
            if typing.get_origin(kinds[key]) is Literal:
                comment += f" ({' | '.join(typing.get_args(kinds[key]))})"
            flag = f"--{key} {default}"
            lines.append(f"  {flag:34} {comment}")
    return "\n".join(lines)


def extended(cls: type[S], other: type, keys: Iterable[str]) -> type[S]:
    """The settings `cls`, with these fields of another dataclass added, or put in place of its own."""
    kinds = typing.get_type_hints(other)
    defaults = {field.name: field.default for field in dataclasses.fields(other)}
    added = []
    for key in keys:
        if defaults[key] is dataclasses.MISSING or not _is_plain(kinds[key]):
            cure = (
                "give it a default, and a type that is int, float, str, bool, a tuple of one of those, or one or None"
            )
            raise Mistake(f"the field {key} of {other.__name__} cannot be a flag: {cure}")
        added.append((key, kinds[key], dataclasses.field(default=defaults[key])))
    about = {"__module__": cls.__module__, "_added": [key for key, _, _ in added]}
    return dataclasses.make_dataclass(cls.__name__, added, bases=(cls,), namespace=about, frozen=True) if added else cls


def _is_plain(kind: Any) -> bool:
    """Whether `convert` knows the type."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union, tuple):
        first, *others = typing.get_args(kind)
        return _is_plain(first) and set(others) <= {first, type(None), ...}
    if typing.get_origin(kind) is Literal:
        return all(isinstance(option, str) for option in typing.get_args(kind))
    return kind in (int, float, str, bool)


def _read_flag(words: list[str], kinds: dict[str, Any]) -> _Assignment:
    """Take one flag and its values off the front of `words`."""
    key, equals, text = words.pop(0)[2:].partition("=")
    key = key.replace("-", "_")
    if key not in kinds:
        raise Mistake(_unknown(key, kinds))
    many = typing.get_origin(kinds[key]) is tuple or kinds[key] is Any
    is_switch = kinds[key] in (bool, bool | None, Any)
    values = [text] if equals else []
    while words and (many or not values):
        is_config = words[0].endswith(".py") and (bool(values) or is_switch)
        if words[0].startswith("--") or is_config:
            break
        values.append(words.pop(0))
    if values:
        return "--", key, values if many else values[0]
    if is_switch:
        return "--", key, True
    raise Mistake(f"--{key} needs a value")


def _assignments(argv: Sequence[str], kinds: dict[str, Any]) -> tuple[list[_Assignment], list[_Assignment]]:
    """Those of a command line's config files, and those of its flags."""
    words = list(argv)
    from_files: list[_Assignment] = []
    from_flags: list[_Assignment] = []
    while words:
        if words[0].startswith("--"):
            from_flags.append(_read_flag(words, kinds))
        elif words[0].endswith(".py"):
            from_files += read_config(Path(words.pop(0)))
        else:
            raise Mistake(f"unexpected {words[0]!r}: give config files as x.py and settings as --key value")
    return from_files, from_flags


def peek(cls: type, argv: Sequence[str], key: str) -> Any:
    """One setting of a command line, on which it depends what other flags there are. Any flag is taken for now."""
    words = [word for word in argv if word not in ("--help", "-h")]
    flags = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
    kinds = dict.fromkeys(flags, Any) | typing.get_type_hints(cls)
    from_files, from_flags = _assignments(words, kinds)
    found = [value for _, name, value in from_files + from_flags if name == key]
    return convert(found[-1], kinds[key]) if found else getattr(cls, key)


def parse(cls: type[S], argv: Sequence[str]) -> S:
    """Build the settings from a command line."""
    if "--help" in argv or "-h" in argv:
        print(describe(cls))
        raise SystemExit(0)
    kinds = typing.get_type_hints(cls)
    from_files, from_flags = _assignments(argv, kinds)

    # The last assignment wins.
    values = {}
    for where, key, value in from_files + from_flags:
        if key not in kinds:
            raise Mistake(where + _unknown(key, kinds))
        try:
            values[key] = convert(value, kinds[key])
        except Mistake as error:
            raise Mistake(f"{where}{key}: {error}") from None
    settings = cls(**values)
    vars(settings)["_typed"] = {key for _, key, _ in from_flags}
    return settings


def from_python(cls: type[S], values: dict[str, Any], allowed: str) -> S:
    """Settings from a call's keyword arguments, checked as flags are. `allowed` names those that the call uses."""
    kinds = typing.get_type_hints(cls)
    converted = {}
    for key, value in values.items():
        if key not in allowed.split():
            raise Mistake(f"this call takes no {key}, only {', '.join(allowed.split())}")
        try:
            converted[key] = convert(value, kinds[key])
        except Mistake as error:
            raise Mistake(f"{key}: {error}") from None
    return cls(**converted)


def typed(settings: Any) -> set[str]:
    """The keys that were given as flags. For settings that were made in Python, those that are not at their defaults."""
    changed = {field.name for field in dataclasses.fields(settings) if getattr(settings, field.name) != field.default}
    return vars(settings).get("_typed", changed)


def require(settings: object, keys: str, low: float, high: float = math.inf) -> None:
    """Refuse settings, named in `keys` with spaces between, that lie outside low..high."""
    bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
    for key in keys.split():
        value = getattr(settings, key)
        for number in value if isinstance(value, tuple) else [value]:
            if number is not None and not low <= number <= high:
                raise Mistake(f"--{key} must be {bounds}, got {number}")


def one_line(error: BaseException) -> str | None:
    """What to show for a user's mistake or a fault of the system. Anything else is a bug, which needs its traceback."""
    expected = isinstance(error, OSError) or getattr(error, "is_mistake", False)
    if not expected or os.environ.get("NANOCFG_DEBUG"):
        return None
    return "error: " + " ".join(str(error).splitlines())


def run(
    cls: type[S] | Callable[[list[str]], type[S]], job: Callable[[S], object], argv: Sequence[str] | None = None
) -> None:
    """Run a stage with the settings of a command line. NANOCFG_DEBUG=1 shows a mistake's traceback too.

    In place of the class of the settings, a function may choose it by that command line.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # results are often sent to a file that we must read back
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        job(parse(cls if isinstance(cls, type) else cls(words), words))
        sys.stdout.flush()
    except BrokenPipeError:  # as in `sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        if message := one_line(error):
            raise SystemExit(message) from None
        raise
