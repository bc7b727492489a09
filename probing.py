"""These live in probe.py."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    import report
else:
    from . import report

__getattr__ = report._moved(
    probe="Array Results Settings MASKS MEASURES WINDOW Examples draw classes tally scores baselines states solved "
    "best_layer whiteners Reading Probes train_probes learned"
)
