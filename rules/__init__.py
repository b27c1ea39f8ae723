"""The multiplier rules, a file for each family. Equations are those of arXiv 2403.08428."""
