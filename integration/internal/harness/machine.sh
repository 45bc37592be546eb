#!/bin/sh
# Becomes the init of a Machine. It runs as process 1 of new namespaces, and $1 is an empty directory.
set -eu
[ $$ = 1 ]

mount --make-rprivate /
mount -t tmpfs -o size=1G machine "$1"
cd "$1"
mkdir changes work root units
mount -t overlay -o lowerdir=/,upperdir=changes,workdir=work machine root

# None of the developer's services may start, so the only units are the journal's and empty targets.
cp /lib/systemd/system/systemd-journald.service /lib/systemd/system/systemd-journald.socket units
for target in sysinit basic network-online shutdown; do
	printf '[Unit]\nDefaultDependencies=no\n' >units/$target.target
done
printf '[Unit]\nWants=systemd-journald.service\n' >units/multi-user.target
for dir in dev run tmp var/tmp var/log etc/systemd lib/systemd/system lib/systemd/system-generators; do
	mount -t tmpfs -o mode=755 machine root/$dir
done
cp units/* root/lib/systemd/system
chmod 1777 root/tmp root/var/tmp
mkdir root/dev/shm root/dev/pts
mount -t devpts -o newinstance devpts root/dev/pts
ln -s pts/ptmx root/dev/ptmx
for device in null zero full random urandom tty; do
	cp -a /dev/$device root/dev
done

# The kernel's settings are the developer's too.
mount -t proc proc root/proc
mount --bind -o ro root/proc/sys root/proc/sys
mount -t tmpfs -o mode=755 machine root/sys
mkdir -p root/sys/fs/cgroup
mount -t cgroup2 cgroup2 root/sys/fs/cgroup
mount -o remount,ro root/sys

cd root
pivot_root . mnt
umount --lazy /mnt
cd /
# Images for containers have packages start no services, and give the machine no identity.
rm -f /usr/sbin/policy-rc.d
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
echo "the machine boots"
exec env -i container=walrelay-test setpriv --bounding-set=-sys_boot,-sys_module,-sys_time,-net_admin /lib/systemd/systemd --unit=multi-user.target
