"""Every bound on what envd accepts or holds. docs/reference/envd.md lists them."""

KIB = 1 << 10
MIB = 1 << 20

# On each port.
CONNECTIONS = 4096
HEAD_BYTES = 64 * KIB
MESSAGE_BYTES = 16 * MIB
# All messages over SMALL_MESSAGE_BYTES that are in memory at once. Small ones always get through.
LARGE_MESSAGES_BYTES = 32 * MIB
SMALL_MESSAGE_BYTES = 16 * KIB
MESSAGE_SECONDS = 60
STREAMS = 2048

COMMANDS = 1024
# The output that is kept: of one command, of all commands, and of one command once it has been delivered.
RECORD_BYTES = 1 * MIB
ALL_RECORDS_BYTES = 16 * MIB
DELIVERED_BYTES = 64 * KIB
# The output of the main process, over all its runs.
MAIN_LOG_BYTES = 8 * MIB
LAST_OFFSET = 2**62
# The ended commands that are remembered: those whose end nobody has received, and the others.
UNCLAIMED_ENDS = 1024
CLAIMED_ENDS = 64

UPLOAD_FILES = 10_000
# How much of an uploaded file waits in memory. The rest waits on the disk.
UPLOAD_MEMORY_BYTES = 128 * KIB
METADATA_BYTES = 4096
LISTING_DEPTH = 1024
LISTING_ENTRIES = 100_000
WATCHERS = 256
# Events that wait to be fetched, over all watchers.
WATCH_EVENTS = 50_000

LOG_ENTRIES = 1000
LOG_ENTRY_CHARACTERS = 400
