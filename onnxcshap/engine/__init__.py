"""Runs a graph over samples, references and targets, and checks the sums."""
