"""These live in report.py."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    import report
else:
    from . import report

__getattr__ = report._moved(report="Array page log_scale centred heat_map tree")
