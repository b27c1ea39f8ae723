"""Plots, the HTML report, and the wording that they share with the terminal."""
