"""DeepCSHAP, and what holds it to the Shapley values: the guard, refining and the check."""
