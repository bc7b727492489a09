"""Progress and summaries go to stderr, so that stdout holds results only."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has closed must not stop a run from being saved
        tqdm.write(text, file=sys.stderr)


def show(text: str) -> None:
    """Print a result. A reader that has had enough, such as `head`, does not stop the work that is still to do."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def progress(work: Iterable[T], name: str) -> Iterable[T]:
    """The same items, under a bar that shows only on a terminal."""
    return tqdm(list(work), name, leave=False, disable=None)
