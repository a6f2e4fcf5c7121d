#!/bin/sh
# Installs or upgrades aenv from the checkout that holds this script, as systemd units.
set -eu
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
umask 022

PREFIX=/opt/aenv
UNITS=/etc/systemd/system
ALL="store scheduler gateway nodelet"
export AENV_HOME=/var/lib/aenv AENV_CONFIG=/etc/aenv/config.toml
CHECKOUT=$(cd "$(dirname "$0")/.." && pwd)

usage() {
    cat <<EOF
Usage: $0 [--runtime firecracker|container] [--services LIST] | --uninstall

  --runtime    For a first install; later it is node.runtime in $AENV_CONFIG. By default firecracker.
  --services   Which of store,scheduler,gateway,nodelet this host runs. By default those that it
               runs already, or else all.
  --uninstall  Pauses this node's sandboxes and removes aenv. Settings and data stay.
EOF
}

fail() {
    printf 'install.sh: %s\n' "$*" >&2
    exit 1
}

unit() {
    if [ "$1" = nodelet ]; then echo aenv-nodelet.service; else echo "aenv@$1.service"; fi
}

wanted() {
    case " $services " in *" $1 "*) ;; *) return 1 ;; esac
}

check_node() {
    release=$(uname -r)
    printf '6.1\n%s\n' "$release" | sort --version-sort --check=quiet ||
        fail "Linux $release is older than 6.1: install a newer kernel"
    for module in fuse loop tun ublk_drv; do modprobe --quiet "$module" 2>/dev/null || true; done
    [ -e /dev/ublk-control ] ||
        echo "This kernel has no ublk, so disks are served through FUSE. On Ubuntu, try linux-modules-extra-$release."
    [ -e "$AENV_CONFIG" ] || [ "$runtime" = container ] || { grep -qwE 'vmx|svm' /proc/cpuinfo && [ -e /dev/kvm ]; } ||
        fail "Firecracker needs KVM, which this host lacks: turn it on, or choose --runtime container"
}

install_release() {
    packages="ca-certificates iproute2 nftables python3-venv"
    # shellcheck disable=SC2086
    if ! dpkg --status $packages >/dev/null 2>&1; then
        apt-get -qq update
        DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get -qq install --yes --no-install-recommends $packages
    fi
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "aenv needs Python 3.11: use Debian 12, Ubuntu 24.04, or a later one"
    # A folder of its own, so that a failure here leaves the running release alone.
    release=$(mktemp -d "$PREFIX/release-XXXXXX")
    chmod 755 "$release"
    echo "Installing aenv in $release"
    python3 -m venv "$release"
    "$release/bin/pip" install --quiet --no-cache-dir --constraint "$CHECKOUT/requirements.txt" "$CHECKOUT"
}

# keep PATH MODE OWNER TEXT: writes a file for the services, unless it is there.
keep() {
    [ -e "$1" ] || printf '%b\n' "$4" | install -D -m "$2" -o "$3" -g aenv /dev/stdin "$1"
}

secret() {
    od -An -N20 -tx1 /dev/urandom | tr -d ' \n'
}

configure() {
    id aenv >/dev/null 2>&1 || useradd --system --user-group --home-dir "$AENV_HOME" --shell /usr/sbin/nologin aenv
    install -d -m 700 -o aenv -g aenv "$AENV_HOME"
    node=$(uname -n | tr '[:upper:]_' '[:lower:]-' | cut -c 1-63)
    keep "$AENV_CONFIG" 640 root "[node]\nid = '$node'\nruntime = '$runtime'"
    keep "$AENV_HOME/api-key" 600 aenv "e2b_$(secret)"
    keep "$AENV_HOME/cluster-token" 600 aenv "$(secret)"
}

remove_service() {
    if [ "$1" = nodelet ] && systemctl --quiet is-enabled aenv-nodelet.service 2>/dev/null; then
        echo "Pausing this node's sandboxes"
        # A nodelet that was stopped has left them running.
        start nodelet start
        keeper=$(systemctl show --value --property MainPID aenv-nodelet.service)
        kill -USR1 "$keeper"
        tail --pid="$keeper" -f /dev/null
    fi
    systemctl --quiet disable --now "$(unit "$1")" 2>/dev/null || true
}

# Returns once the service, or a child of it, listens.
start() {
    systemctl "$2" "$(unit "$1")"
    for _ in $(seq 600); do
        main=$(systemctl show --value --property MainPID "$(unit "$1")")
        [ "$main" != 0 ] || break
        for pid in "$main" $(cat "/proc/$main/task/$main/children" 2>/dev/null); do
            if ss --no-header --listening --tcp --processes | grep -q "pid=$pid,"; then return; fi
        done
        sleep 0.5
    done
    journalctl --no-pager --lines 5 --output cat --unit "$(unit "$1")" >&2
    fail "the $1 did not start: see journalctl -u $(unit "$1")"
}

# Block servers outlive an upgrade, and keep their release until they end.
remove_unused_releases() {
    for old in "$PREFIX"/release-*; do
        [ "$old" = "$(readlink "$PREFIX/current")" ] || grep -qs "[/]${old#/}/" /proc/[0-9]*/cmdline || rm -rf "$old"
    done
}

runtime='' services='' uninstall=''
while [ $# -gt 0 ]; do
    case $1 in
    --runtime | --services)
        [ -n "${2-}" ] || fail "$1 needs a value: see --help"
        if [ "$1" = --runtime ]; then runtime=$2; else services=$(printf %s "$2" | tr , ' '); fi
        shift
        ;;
    --uninstall) uninstall=yes ;;
    --help | -h) usage && exit ;;
    *) fail "$1 is not an option: see --help" ;;
    esac
    shift
done
case $runtime in '' | firecracker | container) ;; *) fail "--runtime must be firecracker or container" ;; esac
for service in $services; do
    case " $ALL " in *" $service "*) ;; *) fail "$service is not a service: choose among $ALL" ;; esac
done
[ "$(id -u)" = 0 ] || fail "it needs root: run it with sudo"
[ -d /run/systemd/system ] || fail "this host does not run systemd: use Docker, or aenv up"
command -v apt-get >/dev/null || fail "this host has no apt-get: use Docker, or aenv up"
exec 9>/run/aenv-install.lock
flock --nonblock 9 || fail "another install is under way: wait for it"

if [ "$uninstall" ]; then
    for service in nodelet gateway scheduler store; do remove_service "$service"; done
    rm -rf "$PREFIX" /usr/local/bin/aenv "$UNITS/aenv@.service" "$UNITS/aenv-nodelet.service" /etc/modules-load.d/aenv.conf
    systemctl daemon-reload
    echo "aenv is removed. $AENV_CONFIG, $AENV_HOME and /var/cache/aenv stay, for the next install."
    exit
fi

if [ "$runtime" ] && [ -e "$AENV_CONFIG" ] && ! grep -q "runtime *= *.$runtime" "$AENV_CONFIG"; then
    fail "$AENV_CONFIG does not name the runtime $runtime: change node.runtime there"
fi
runtime=${runtime:-firecracker}
if [ -z "$services" ]; then
    for service in $ALL; do
        if systemctl --quiet is-enabled "$(unit "$service")" 2>/dev/null; then services="$services $service"; fi
    done
fi
services=${services:-$ALL}
if wanted nodelet; then check_node; fi

mkdir -p "$PREFIX"
trap remove_unused_releases EXIT
install_release
configure
# Also refuses settings that the new release cannot read, before anything is stopped.
"$release/bin/python" -c 'from aenv_core.config import load_settings; load_settings()' 2>&1 | tail -n 1 | grep . &&
    fail "mend $AENV_CONFIG, and run this again"
if wanted nodelet; then
    "$release/bin/aenv" setup >/dev/null
    "$release/bin/aenv" doctor || fail "cure the problems above, and run this again"
    mkdir -p /etc/modules-load.d
    printf '%s\n' fuse loop tun ublk_drv >/etc/modules-load.d/aenv.conf
    echo "The nodelet turns on IP forwarding for sandboxes alone, and lets their traffic through iptables."
fi

ln -sfn "$release" "$PREFIX/current"
ln -sfn "$PREFIX/current/bin/aenv" /usr/local/bin/aenv
install -m 644 "$CHECKOUT"/deploy/systemd/*.service "$UNITS"
systemctl daemon-reload
for service in nodelet gateway scheduler store; do wanted "$service" || remove_service "$service"; done
for service in $ALL; do
    if wanted "$service"; then
        systemctl --quiet enable "$(unit "$service")"
        start "$service" restart
    fi
done
echo "aenv runs: ${services# }."
if wanted gateway; then echo "Log in with: sudo cat $AENV_HOME/api-key | aenv auth http://127.0.0.1:8080"; fi
