"""Measuring a training step on one rank, without waiting for the device. Nothing here knows Lightning."""
