"""These live in attention.py."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    import report
else:
    from . import report

__getattr__ = report._moved(attention="Array Cells Statistic blocked_pairs centre distance_sums peak shifted")
