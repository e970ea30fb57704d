"""A small GPT that shows the whole job on one machine."""
