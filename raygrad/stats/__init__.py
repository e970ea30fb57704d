"""The mergeable record, the values made from it, and the kernels that measure tensors."""
