"""Detectors: arrays of figures in, alerts out."""
