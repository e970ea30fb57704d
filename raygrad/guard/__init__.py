"""SpikeGuard's parts: judging a step on the device, acting on it, and following up on the host."""
