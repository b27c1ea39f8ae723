"""Finds the complex pairs, activations, pools and layers in a graph of primitives."""
