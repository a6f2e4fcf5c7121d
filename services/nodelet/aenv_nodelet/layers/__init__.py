"""The bytes of disks, memory and runtime states: caching, loading, packing, merging and publishing."""
