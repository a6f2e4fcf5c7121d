"""The messages of /dev/fuse, as <linux/fuse.h> has them at version 7.31."""

import struct

VERSION = (7, 31)
ROOT_NODE = 1

LOOKUP = 1
FORGET = 2
GETATTR = 3
SETATTR = 4
OPEN = 14
READ = 15
WRITE = 16
STATFS = 17
RELEASE = 18
INIT = 26
BATCH_FORGET = 42
FALLOCATE = 43

# Flags of INIT.
ASYNC_READ = 1 << 0
BIG_WRITES = 1 << 5
PARALLEL_DIROPS = 1 << 18
MAX_PAGES = 1 << 22
# Flags of OPEN's reply.
FOPEN_DIRECT_IO = 1 << 0
FOPEN_KEEP_CACHE = 1 << 1
# Of SETATTR.
FATTR_SIZE = 1 << 3
# Of FALLOCATE.
FALLOC_FL_PUNCH_HOLE = 0x02
FALLOC_FL_ZERO_RANGE = 0x10

# length, opcode, request's id, node
IN_HEADER = struct.Struct("IIQQ16x")
# length, negated errno, request's id
OUT_HEADER = struct.Struct("IiQ")
# major, minor, read-ahead, flags
INIT_IN = struct.Struct("IIII")
# the same, then background requests, congestion threshold, longest write, time granularity, most pages
INIT_OUT = struct.Struct("IIIIHHIIH34x")
# node, generation, seconds that the name holds, seconds that the attributes hold; ATTR follows
ENTRY_OUT = struct.Struct("QQQQ8x")
# seconds that the attributes hold; ATTR follows
ATTR_OUT = struct.Struct("Q8x")
# inode, size, sectors, mode, links, block size; times and owners are 0
ATTR = struct.Struct("QQQ36xII12xI4x")
# which fields are given, size
SETATTR_IN = struct.Struct("I12xQ")
# the flags of open(2)
OPEN_IN = struct.Struct("I")
OPEN_OUT = struct.Struct("8xI4x")
# offset, length; of READ, and of WRITE, whose data follows
IO_IN = struct.Struct("8xQI20x")
WRITE_OUT = struct.Struct("I4x")
# offset, length, mode
FALLOCATE_IN = struct.Struct("8xQQI")
# block size, longest name, fragment size
STATFS_OUT = struct.Struct("40xIII28x")
