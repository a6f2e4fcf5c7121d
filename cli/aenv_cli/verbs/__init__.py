"""The client's commands. They import `aenv_cli.client` when they run, so that `--help` is quick."""
