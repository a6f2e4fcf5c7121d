"""The machine around envd: the kernel, the accounts and the duties of process 1."""
