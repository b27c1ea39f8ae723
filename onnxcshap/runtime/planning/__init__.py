"""Decides which values are stored, where, and which kernel computes each."""
