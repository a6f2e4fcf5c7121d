"""What is the same in every guest. Clones keep these, so each sandbox has a network namespace around it."""

ADDRESS = "169.254.0.21"
MAC = "02:ae:00:00:00:21"
# The guest's default route and name server.
ROUTER_ADDRESS = "169.254.0.22"
ROUTER_MAC = "02:ae:00:00:00:22"
PREFIX_LENGTH = 30

ENVD_PORT = 49983
# envd's port for the nodelet alone. The traffic tunnel refuses it.
CONTROL_PORT = 49982
# Where the code interpreter's SDKs send code to be run. The gateway guards it as it does envd's port.
INTERPRETER_PORT = 49999
# The release of E2B's envd whose features ours has.
ENVD_VERSION = "0.6.4"

# What Docker gives an image that sets no PATH.
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The tags of a template's start command and of a main process. Neither keeps a sandbox from hibernating.
START_TAG = "aenv-start-command"
MAIN_TAG = "aenv-main-process"
# A command whose tag begins so is the one kind that outlives the main process.
TOOL_TAG = "aenv-tool"
# A sandbox with "false" under this key of its metadata never hibernates.
HIBERNATE_KEY = "aenv.hibernate"

# Where the guest-tools drive is mounted: under /dev, so that it leaves no trace in the image.
TOOLS_MOUNT = "/dev/.aenv"
# Where a build's guest has the disks that a step takes files from, each under its number.
SOURCES_MOUNT = "/dev/.aenv-sources"
# Run as process 1, with no arguments and an empty environment. It becomes envd.
INIT = f"{TOOLS_MOUNT}/init"
