# shellcheck shell=bash disable=SC2034
# fabric: manual
# A thousand groups, and then more than the switch has MLIDs for.

fabric mlids=1088

configure() {
    for ((i = 0; i < $1; i++)); do
        echo "multicast 239.2.$((i / 250)).$((i % 250 + 1))"
    done >groups.cfg
}

patience=180
configure 1000
bridge b -c groups.cfg
expect "it joins 1000 groups" joined b
expect "the subnet manager agrees" memberships 1000
expect "it rejoins them after a restart" rejoins b restart_manager
within 60 carrier 1
expect "the first and the last cross" both_ways 239.2.0.1 239.2.3.250

configure 1200
ctl b reload >/dev/null
# IPoIB has three of the MLIDs.
expect "it reports those that do not fit" within 120 says '115 groups are not joined' ctl b health
expect "the others still cross" both_ways 239.2.0.1
expect "it ends well" stop b
expect "it leaves them all" within 120 memberships 0
