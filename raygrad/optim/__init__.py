"""Sharded optimizers: the shard layout, the exchange between ranks, and state dicts."""
