"""The raygrad command."""
