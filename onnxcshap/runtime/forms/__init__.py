"""Other ways to compute a layer, from which each device picks the cheapest."""
