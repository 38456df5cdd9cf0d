#!/bin/sh
# two-hosts.sh PROGRAM ARGS: runs two ranks on each of two hosts, under Open MPI's mpirun.
# Start it in new network, mount and UTS namespaces. They become host a, and it makes host b.
set -eu
PATH=$PATH:/usr/sbin:/sbin

# mpirun calls this script again, where it would call ssh, with a command for the remote shell.
if [ "$1" = b ]; then
    shift
    exec ip netns exec b unshare --uts sh -c "hostname b; $*"
fi

hostname a
mount -t tmpfs tmpfs /run
printf '127.0.0.1 localhost\n127.0.1.1 a\n10.77.0.2 b\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
ip netns add b
# Both hosts list one useless address first, as if they ran Docker.
for host in "" "-n b"; do
    printf '%s\n' "link set lo up" "link add docker0 up type bridge" \
        "address add 172.17.0.1/16 dev docker0" | eval "ip $host -batch -"
done
ip link add fabric up type veth peer name fabric netns b
ip address add 10.77.0.1/24 dev fabric
ip -n b address add 10.77.0.2/24 dev fabric
ip -n b link set fabric up

exec mpirun --host a:2,b:2 --mca plm_rsh_agent "$0" --mca btl self,tcp \
    --mca btl_tcp_if_include fabric --mca oob_tcp_if_include fabric "$@"
