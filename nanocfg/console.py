"""Progress and summaries go to stderr, so that stdout holds results only."""

import contextlib
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has closed must not stop a run from being saved
        tqdm.write(text, file=sys.stderr)


def progress(work: Iterable[T], name: str) -> Iterable[T]:
    """The same items, under a bar that shows only on a terminal."""
    return tqdm(list(work), name, leave=False, disable=None)
