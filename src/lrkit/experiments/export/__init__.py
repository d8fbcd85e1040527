"""A run's model, weight average or ensemble as a file that predicts without lrkit."""

from lrkit.experiments.export.exporting import ExportResult, export_run

__all__ = ["ExportResult", "export_run"]
