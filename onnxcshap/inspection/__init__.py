"""Shows a network as complex layers, with the rule that each gets."""
