"""Runs graphs as fused kernels: one plan, and a small back end for each kind of device."""
