"""The experiments of the DeepCSHAP paper (arXiv 2403.08428). See docs/experiments.md."""
