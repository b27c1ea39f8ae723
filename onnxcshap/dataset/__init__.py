"""Explaining a whole data set into a Zarr store, and summing it up. See docs/datasets.md."""
