# shellcheck shell=bash
# The module itself, with stock tools only. Run this first when another scenario fails.

counter() { on "$1" cat "/sys/class/infiniband/softib$1/ports/1/hw_counters/$2"; }

# mckey_gets all|nothing COMMAND...: from host 2 to host 1. The command runs once that has joined.
mckey_gets() {
    local got=error seconds=60
    [ "$1" = all ] || seconds=2
    start receiver 1 stdbuf -oL mckey -m 239.1.1.1 -b 203.0.113.11 -C 10
    if within 60 logged receiver "joined dgid" && "${@:2}" &&
        on 2 timeout 60 mckey -m 239.1.1.1 -b 203.0.113.12 -s -C 10 >/dev/null; then
        got=nothing
        within $seconds logged receiver 'transfers complete' >/dev/null && got=all
    fi
    stop receiver KILL
    [ "$got" = "$1" ]
}

flap() {
    cable 1 0
    within 60 not carrier 1 && within 60 not says ca:2 on 4 saquery --smkey 1 MCMR || return
    cable 1 1
    within 60 carrier 1
}

expect "ibnetdiscover finds five adapters" [ "$(on 1 ibnetdiscover | grep -c ^Ca)" = 5 ]
expect "saquery finds the broadcast group" says ff12:401b:ffff::ffff:ffff on 1 saquery -g
expect "perfquery reads the switch" says PortXmitPkts on 1 perfquery 2 1
sent() { on 1 cat /sys/class/infiniband/softib1/ports/1/counters/port_xmit_packets; }
before=$(sent)
on 1 perfquery --Reset_only
expect "and resets a port's counters" [ "$(sent)" -lt "$before" ]
expect "IPoIB carries a ping" on 1 ping -q -c 1 -W 30 203.0.113.12
expect "mckey passes" mckey_gets all true
expect "nothing arrives by a membership from before a cable pull" mckey_gets nothing flap
expect "a new one works" mckey_gets all true

partitions 'Default=0x7fff, ipoib : ALL=limited, SELF=full;'
for n in 1 2; do
    expect "host $n becomes a limited member" \
        within 60 on $n grep -qx 0x7fff /sys/class/infiniband/softib$n/ports/1/pkeys/0
done
expect "a limited member reaches a full one" within 60 on 1 ping -c 1 -W 2 203.0.113.14
within 60 carrier 2
expect "two limited members do not meet" mckey_gets nothing true
expect "which counts as a P_Key violation" [ "$(counter 1 bad_pkey)" -ge 10 ]

# A membership that is left without a subnet manager holds the module up until it times out.
for n in 0 1 2 3 4; do on $n ip link set ib0 down; done
settle
stop sm
expect "the module unloads" rmmod softib
expect "a port's MTU must be one of InfiniBand's" not insmod /infiniband/softib.ko mtus=1500
expect "the kernel has not complained" not says 'WARNING|BUG|Call Trace' dmesg
