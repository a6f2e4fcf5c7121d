"""The loader: a process that fills the node's block cache on request, and keeps it within its size.

It is apart from the block servers, whose one thread must not share a process with gRPC and hashing. It is
apart from the nodelet because the nodelet's own threads read from guests' disks: one that waits for a block
cannot be killed until the block comes. See docs/internals/cache.md.
"""
