"""Sharded optimizers (the layout, the exchange between ranks, state dicts), and Lion and Muon for a whole model."""
