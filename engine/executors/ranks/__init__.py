"""A worker that is a group of ranks, on torch.distributed. The first leads; the others follow."""
