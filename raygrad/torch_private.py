"""Every private name of torch that raygrad uses. tests/test_torch_private.py fails when one moves."""
