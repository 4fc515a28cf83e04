# shellcheck shell=bash
# fabric: manual
# The subnet manager, the cable, the address and the adapter come and go under one bridge.

# A standby would otherwise take 40 s to give the master up.
printf 'sminfo_polling_timeout 1000\npolling_retry_number 3\n' >opensm.conf
cabling
groups=(239.1.1.1/RDMA 239.1.1.2)

survives() { rejoins b "$@" && within 60 carrier 1 && both_ways "${groups[@]}"; }

first_start() {
    manager sm 4
    for n in 0 1 2 3 4; do address $n; done
}
fail_over() {
    mkdir standby.cache
    for n in 0 1 2 3 4; do
        printf '%s %#06x %#06x\n\n' "$(guid $n)" $((40 + n)) $((40 + n))
    done >standby.cache/guid2lid
    manager standby 3 --honor_guid2lid
    within 60 logged standby STANDBY && stop sm KILL
}
flap() {
    cable 0 0
    within 60 says 'port_down' ctl b --json health
    cable 0 1
}
renumber() {
    ip address flush dev ib0
    ip address add 203.0.113.20/24 dev ib0
}
replug() {
    adapter 0 0
    adapter 0 1
    address 0
}

bridge b "${groups[@]}"
expect "it waits for the port" within 60 logged b 'waiting for the port'
expect "a start before the subnet manager and the address" survives first_start
expect "a restart of the subnet manager" survives restart_manager --priority 1
expect "a failover" survives fail_over
expect "which changed the LID" logged b 'the LID changed'
expect "a cable pull" survives flap
expect "a new address" survives renumber
expect "the adapter's removal and return" survives replug
expect "it ends well" stop b
