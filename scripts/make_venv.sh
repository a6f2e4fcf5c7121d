#!/bin/sh
# Makes .venv with aenv and the pinned packages in it. Installs Debian's or Ubuntu's Python if need be.
set -eu
cd "$(dirname "$0")/.."

fits() {
    "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

if [ ! -x .venv/bin/uv ]; then
    python=python3
    if ! fits "$python"; then
        python=/usr/bin/python3
        root=$([ "$(id -u)" = 0 ] || echo sudo)
        echo "Installing python3-venv"
        $root apt-get -qq update
        $root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes python3-venv ca-certificates
        fits "$python" || { echo "aenv needs Python 3.11 or newer" >&2; exit 1; }
    fi
    "$python" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
fi
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode -r requirements.txt \
    --reinstall-package aenv -e .
