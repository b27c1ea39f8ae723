"""Ranks attribution methods on a model and its data. See docs/evaluation.md."""
