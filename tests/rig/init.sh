# Process 1 of the rig, run by busybox. The root is the outer machine's, read-only.
# The kernel's command line sets DEBIAN, DISK, ADDRESS and PORT; the arguments start the agent.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
busybox=$DEBIAN/usr/bin/busybox

$busybox mount -t proc proc /proc
$busybox mount -t sysfs sys /sys
$busybox mount -t cgroup2 -o favordynmods cgroup2 /sys/fs/cgroup
$busybox mount -t devtmpfs dev /dev
$busybox mkdir /dev/pts /dev/shm
$busybox mount -t devpts devpts /dev/pts
$busybox mount -t tmpfs shm /dev/shm
$busybox mount -t tmpfs -o mode=755 run /run
$busybox ln -s /proc/self/fd /dev/fd
$busybox ln -s fd/0 /dev/stdin

# The modules belong to the rig's kernel, so the outer machine's modprobe would not find them.
$busybox mount -t sysfs sys "$DEBIAN/sys"
printf '#!%s sh\nexec %s chroot %s /usr/sbin/modprobe "$@"\n' "$busybox" "$busybox" "$DEBIAN" >/run/modprobe
$busybox chmod +x /run/modprobe
echo /run/modprobe >/proc/sys/kernel/modprobe
/run/modprobe -a virtio_blk virtio_net kvm-amd tun veth loop ublk_drv nf_tables

$busybox mkdir "$DISK"
$busybox mount -t ext4 -o noatime,noinit_itable /dev/vda "$DISK"
$busybox mkdir -m 1777 "$DISK/tmp"

$busybox hostname rig
$busybox ip link set lo up
$busybox ip address add "$ADDRESS/24" dev eth0
$busybox ip link set eth0 up
echo 1 >/proc/sys/net/ipv4/ip_forward
ulimit -n 65536

# No guest may run on CPU 0. Whichever CPU restores its x87 state, QEMU rewrites a word of CPU 0's flags with no
# lock (cpu_clear_ignne), and that word also says whether nested paging is on. A lost update hangs the guest.
# This shell stays, to reap orphans.
$busybox taskset 6 "$@" "$ADDRESS" "$PORT"
