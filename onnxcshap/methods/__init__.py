"""From rules to the backward multiplier graph."""
