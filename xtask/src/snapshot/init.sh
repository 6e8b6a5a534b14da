#!/bin/busybox sh
# The guest's first process. It makes each program in /commands dump core, writes the core files to
# the disk as one archive, and powers off.
export PATH=/busybox
/bin/busybox mkdir -p /busybox /cores /dev /proc
/bin/busybox --install -s /busybox
mount -t proc proc /proc
mount -t devtmpfs dev /dev
mount -t tmpfs -o size=70% cores /cores
ulimit -c unlimited

while read -r name command; do
    echo "/cores/$name" > /proc/sys/kernel/core_pattern
    echo 0 > /proc/sys/kernel/core_uses_pid
    : > /output
    env -i $command > /output &
    while ! grep -q ready /output && [ -e /proc/$!/exe ]; do sleep 0.1; done
    sleep 1
    kill -ABRT $! 2> /dev/null
    wait $!
done < /commands

tar -c -f /dev/nvme0n1 -C / cores
sync
poweroff -f
