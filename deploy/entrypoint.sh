#!/bin/sh
# Runs `aenv` with the container's arguments. A node first gets its cgroups, and what `aenv setup` makes:
# that takes mounts, which an image's build may not make.
set -eu

take_cgroups() {
    # Docker shows a container its own cgroups, read-only.
    findmnt --noheadings --list --types cgroup,cgroup2 --options ro --output TARGET | while read -r point; do
        mount -o remount,bind,rw "$point"
    done
    # Under v2, a group that is not the host's root may have processes or limited children, but not both.
    if [ -e /sys/fs/cgroup/cgroup.type ]; then
        mkdir -p /sys/fs/cgroup/services
        pids=$(cat /sys/fs/cgroup/cgroup.procs)
        for pid in $pids; do
            echo "$pid" 2>/dev/null >/sys/fs/cgroup/services/cgroup.procs || true
        done
    fi
}

case "$*" in
up* | "serve nodelet"*)
    take_cgroups
    aenv setup
    ;;
esac
exec aenv "$@"
