"""Fits users' samples and backgrounds to a model."""
