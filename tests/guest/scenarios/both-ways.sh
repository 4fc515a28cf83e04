# shellcheck shell=bash disable=SC2034
# mckey and our own tools across the bridge, before and after a restart of OpenSM.
# With the argument `busy`, the worker spins.

mode=event options=()
[ "${1:-}" != busy ] || mode=busy options=(-k 1) spinning=1

# Both directions at once, each in a group of its own, since mckey sleeps for seconds.
mckey_crosses() {
    local name status=0 packets=(-C 20 -S 1000)
    start ib_receiver 1 stdbuf -oL mckey -m 239.1.1.1 -b 203.0.113.11 "${packets[@]}"
    start roce_receiver 0 stdbuf -oL mckey -m 239.1.1.2 -b 198.51.100.2 "${packets[@]}"
    within 60 logged ib_receiver 'joined dgid' && within 60 logged roce_receiver 'joined dgid'
    start roce_sender 0 mckey -s -m 239.1.1.1 -b 198.51.100.3 "${packets[@]}"
    start ib_sender 2 mckey -s -m 239.1.1.2 -b 203.0.113.12 "${packets[@]}"
    for name in {ib,roce}_{sender,receiver}; do
        finish "$name" && logged "$name" 'data transfers complete' || status=1
    done
    return $status
}

bridge b "${options[@]}" 239.1.1.1/RDMA 239.1.1.2/RDMA 239.1.1.3
expect "it joins" joined b
expect "it polls in $mode mode" says "\"poll\": *\"$mode\"" ctl b --json cores
expect "mckey crosses both ways" mckey_crosses
expect "mcsender reaches mclisten both ways" both_ways 239.1.1.3

expect "it rejoins after a restart of OpenSM" rejoins b restart_manager
within 60 carrier 1 && within 60 carrier 2
expect "mckey crosses again" mckey_crosses
expect "and so does mcsender" both_ways 239.1.1.3
expect "it ends well" stop b
