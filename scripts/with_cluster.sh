#!/bin/sh
# Runs a command against a new cluster, in a network namespace of its own, and then removes the cluster.
set -eu
aenv="$(dirname "$0")/../.venv/bin/aenv"

if [ "${1-}" != --inside ]; then
    exec unshare --net --mount "$0" --inside "$@"
fi
shift
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
AENV_HOME=$(mktemp -d /var/tmp/aenv-XXXXXX)
export AENV_HOME
trap '"$aenv" down --force; rm -rf "$AENV_HOME"' EXIT
trap 'exit 130' INT TERM
"$aenv" up --detach
variables=$("$aenv" env)
eval "$variables"
no_proxy=127.0.0.1 NO_PROXY=127.0.0.1 "$@"
