"""Comparing gradients with finite differences. Needs torch alone."""
