"""ShardedStrategy, for Lightning."""
