"""A reader of Path of Building 2 exports. It needs no game data and no model."""

from rath.examples.build_export.export import NO_STATS, SAMPLE, STALE, Export

__all__ = ["NO_STATS", "SAMPLE", "STALE", "Export"]
