"""The constants of `aenv_core.guest` that envd needs. It cannot import them; a test compares the two."""

ADDRESS = "169.254.0.21"
ROUTER_ADDRESS = "169.254.0.22"
ENVD_PORT = 49983
CONTROL_PORT = 49982
START_TAG = "aenv-start-command"
MAIN_TAG = "aenv-main-process"
TOOL_TAG = "aenv-tool"
TOOLS_MOUNT = "/dev/.aenv"
SOURCES_MOUNT = "/dev/.aenv-sources"
