"""The attribution methods: which rules, which points, and how to average."""
