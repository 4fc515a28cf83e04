# shellcheck shell=bash
# The InfiniBand fabric, and what can be done to it.
#
#   host  adapter  IPoIB
#   0     softib0  ib0 203.0.113.10   it also has the RoCE network b
#   1-4   softibN  ib0 203.0.113.1N   OpenSM runs on host 4
#
# Host 0 is the initial network namespace, since rxe works in no other. Each of the others is a
# namespace that sees its own adapter only. Further adapters stay on host 0.

knobs=/sys/kernel/debug/softib

# cable ADAPTER 0|1, adapter ADAPTER 0|1
cable() { echo "$2" >"$knobs/softib$1/cable"; }
adapter() { echo "$2" >"$knobs/softib$1/present"; }

# trace +p|-p: a line in dmesg for each packet that an adapter sends.
trace() { echo "module softib $1" >/sys/kernel/debug/dynamic_debug/control; }

# The IPoIB interface of an adapter of host 0.
interface_of() { basename "/sys/devices/softib$1/net/"*; }

guid() { printf '0x0200000000ca%04x' $(($1 + 1)); }

# host N: gives adapter N a namespace. Its interface is made anew, on host 0, and must follow.
host() {
    ip netns add "h$1" &&
        rdma dev set "softib$1" netns "h$1" &&
        ip link set "$(interface_of "$1")" netns "h$1" name ib0 &&
        on "$1" sh -c "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6 && ip link set lo up"
}

# address HOST
address() {
    printf 'address add 203.0.113.1%s/24 dev ib0\nlink set ib0 up\n' "$1" | on "$1" ip -batch -
}

# carrier HOST [INTERFACE]: IPoIB has joined its broadcast group.
carrier() { on "$1" grep -qx 1 "/sys/class/net/${2:-ib0}/carrier"; }

# With cas=6: softib5 becomes a second port of host 0, with 203.0.113.15.
second_port() {
    local interface
    interface=$(interface_of 5)
    ip address add 203.0.113.15/24 dev "$interface" && ip link set "$interface" up &&
        within 60 carrier 0 "$interface"
}

# child HOST: ib0.8001, with 192.0.2.1N.
child() {
    on "$1" ip -batch - <<END
link add link ib0 name ib0.8001 type ipoib pkey 0x8001
address add 192.0.2.1$1/24 dev ib0.8001
link set ib0.8001 up
END
    within 60 carrier "$1" ib0.8001
}

# manager NAME HOST [OPTION]...: an OpenSM. It reads ./opensm.conf and ./partitions.conf.
manager() {
    touch opensm.conf
    mkdir -p "$1.cache"
    # It would have a CPU of its own, and the emulator may stand still for longer than its timeout.
    start "$1" "$2" env OSM_CACHE_DIR="/tmp/$1.cache" OSM_TMP_DIR=/tmp \
        opensm --guid "$(guid "$2")" --config /tmp/opensm.conf --Pconfig /tmp/partitions.conf \
        --log_file stdout -d2 --timeout 500 "${@:3}"
    renice -n -20 -p "$(<"$1.pid")"
}

restart_manager() {
    stop sm
    manager sm 4 "$@"
}

# partitions LINE...: the manager called sm applies them, if it runs.
partitions() {
    printf '%s\n' "$@" >partitions.conf
    [ ! -e sm.pid ] || signal sm HUP
}

# One line for each membership that the subnet administrator knows, without IPoIB's own.
members() {
    local records
    records=$(on 4 saquery --smkey 1 MCMR) || return
    awk -F '[.][.]+' '
        function end() { if (line && line !~ /^MGID=ff12:[46]01b:[0-9a-f]+::(1|ffff:ffff) /) print line }
        /Record dump/ { end(); line = ""; next }
        { gsub(/\t/, "", $1); line = line $1 "=" $2 " " }
        END { end() }' <<<"$records"
}

# memberships COUNT [PATTERN]
memberships() {
    local lines
    lines=$(members) && [ "$(grep -Ec -- "${2:-MGID}" <<<"$lines")" = "$1" ]
}

# cabling [PARAMETER=VALUE]...: all but the subnet manager and the IPoIB addresses.
cabling() {
    local n
    mount -t debugfs debug /sys/kernel/debug && ln -s ../run /var/run &&
        rdma system set netns exclusive && insmod /infiniband/softib.ko "$@" || exit 125
    for n in 1 2 3 4; do
        host $n || exit 125
    done
}

# fabric [PARAMETER=VALUE]...
fabric() {
    local n
    cabling "$@"
    manager sm 4
    for n in 0 1 2 3 4; do
        address $n || exit 125
    done
    for n in 0 1 2 3 4; do
        within 120 carrier $n || exit 125
    done
}
