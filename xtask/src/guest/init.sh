#!/bin/busybox sh
# A guest's first process: sets the machine up, runs the tests and powers off.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/busybox

run_tests() {
    . /settings
    /e2e --include-ignored --test-threads 1 --color never $TESTS
    echo "guest status $?"
    /busybox/poweroff -f
}
[ "$1" = tests ] && run_tests

# runc cannot pivot out of the initramfs, so everything moves to a tmpfs.
if [ "$1" != moved ]; then
    busybox mkdir /busybox /new
    /bin/busybox --install -s /busybox
    mount -t tmpfs -o mode=755 none /new
    for entry in /*; do [ "$entry" = /new ] || cp -a "$entry" /new; done
    exec switch_root /new /init moved
fi

. /settings
mkdir -p /proc /sys /dev /tmp /run /etc
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts pts /dev/pts
ln -s /proc/self/fd /dev/fd
mkdir -p /var/tmp
chmod 1777 /tmp /var/tmp /dev/shm
ln -s /run /var/run
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n' > /etc/passwd
touch /etc/group /etc/hosts /etc/resolv.conf /etc/subuid /etc/subgid
[ -e /bin/sh ] || ln -s busybox /bin/sh
ip link set lo up
for module in /modules/*.ko; do insmod "$module"; done

if [ "$CGROUPS" = v2 ]; then
    mount -t cgroup2 none /sys/fs/cgroup
else
    mount -t tmpfs none /sys/fs/cgroup
    for controllers in cpu,cpuacct cpuset memory pids devices freezer blkio; do
        mkdir "/sys/fs/cgroup/$controllers"
        mount -t cgroup -o "$controllers" none "/sys/fs/cgroup/$controllers"
    done
    if [ "$CGROUPS" = hybrid ]; then
        mkdir /sys/fs/cgroup/unified
        mount -t cgroup2 none /sys/fs/cgroup/unified
    fi
fi

# Emulated interrupts are slow, and the kernel would answer by lowering the highest sample rate.
echo 0 > /proc/sys/kernel/perf_cpu_time_max_percent

echo "Linux $(uname -r) on $(nproc) $(uname -m) CPUs, cgroup $CGROUPS"
if [ -e /lib/systemd/systemd ]; then
    # Without an id, systemd would take this for a first boot and ask questions.
    systemd-id128 new > /etc/machine-id
    cat > /etc/systemd/system/tests.service <<END
[Unit]
Wants=sysinit.target
After=sysinit.target
DefaultDependencies=no
[Service]
ExecStart=/init tests
StandardOutput=tty
TTYPath=/dev/console
END
    exec /lib/systemd/systemd --unit=tests.service --show-status=no --log-level=err
fi
run_tests
