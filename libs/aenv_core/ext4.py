"""How aenv calls mke2fs. Features are listed here, so the host's mke2fs.conf has no say."""

import os

BLOCK = 4096
ENVIRONMENT = {"MKE2FS_CONFIG": os.devnull}
# For a sparse image, with nothing left for the kernel to initialise after mounting.
OPTIONS = ["-q", "-F", "-b", str(BLOCK), "-I", "256", "-E", "assume_storage_prezeroed=1,root_owner=0:0"]
# Linux 6.1 knows all of these.
FEATURES = "none,sparse_super,large_file,filetype,dir_index,ext_attr,extent,flex_bg"
_WRITABLE_FEATURES = "has_journal,resize_inode,huge_file,dir_nlink,extra_isize,64bit,metadata_csum"
# A capture seals a disk that is mounted. Only a journal keeps that consistent under writes, and frees the
# files that were open and deleted. Each mount of the capture replays it, so it is small.
_JOURNAL = ["-J", "size=16"]
ROOT_DISK_OPTIONS = ["-O", f"{FEATURES},{_WRITABLE_FEATURES}", *_JOURNAL, "-i", "16384", "-m", "1"]
# For tune2fs.
MOUNT_DEFAULTS = ["-o", "user_xattr,acl"]
