# shellcheck shell=bash disable=SC2034
# fabric: manual
# A bridge on a child interface, with NAK repair by InfiniBand unicast, while its P_Key changes.

default='Default=0x7fff, ipoib : ALL=full;'
partitions "$default" 'Feed=0x0001, ipoib : ALL=full;'
fabric
child 0
child 1
ib='-d softib1/ib0.8001'
groups=(239.1.1.1/RDMA 239.1.1.2)

repaired() { "$@" && logged listener ' [1-9][0-9]* repaired'; }

bridge b -d softib0/ib0.8001 -e pgm_nak "${groups[@]}"
expect "it joins" joined b
expect "in the child's partition" memberships 2 pkey=0x8001
expect "packets cross" both_ways "${groups[@]}"

ctl b enable drop=5
count=50 roce=--nak expect "NAKs reach an InfiniBand source" repaired to_roce 239.1.1.2
count=50 ib="$ib --nak" expect "NAKs come from an InfiniBand receiver" repaired to_ib 239.1.1.2
ctl b disable drop

expect "it follows the P_Key to another index" \
    rejoins b partitions "$default" 'Feed=0x0001, ipoib, indx0 : ALL=full;'
expect "packets cross" both_ways "${groups[@]}"

others="Feed=0x0001, ipoib : SELF=full, $(guid 1)=full"
partitions "$default" "$others;"
expect "it is unhealthy outside the partition" within 60 not ctl b health
settle
expect "it returns as a limited member" rejoins b partitions "$default" "$others, $(guid 0)=limited;"
expect "packets cross" both_ways "${groups[@]}"
expect "it ends well" stop b
