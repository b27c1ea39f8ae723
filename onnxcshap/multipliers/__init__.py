"""The table of rules, and the way from rules to the backward graph."""
