"""Reads files into arrays. It knows no model: `Wanted` answers its questions about shapes."""
