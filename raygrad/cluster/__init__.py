"""The only code that knows Ray: the embedded start, the relay, the actors and the workers."""
