# shellcheck shell=bash
# fabric: manual
# An IPoIB interface that is down, outside its partition, or a bond.

default='Default=0x7fff, ipoib : ALL=full;'
partitions "$default" 'Feed=0x0001, ipoib : ALL=full;'
fabric cas=6

ip link set ib0 down
bridge b 239.1.1.2
expect "it reports that it cannot work" within 60 logged b 'is not joined|waiting for'
expect "a bridge whose ib0 is down is unhealthy" within 60 says '"healthy": *false' ctl b --json health
expect "and health fails" not ctl b health
ib2roce doctor >doctor.log
expect "doctor looks at ib0" logged doctor ib0
expect "doctor sees that ib0 is down" not logged doctor '^ok +ipoib_address'
stop b
ip link set ib0 up

limited_is_mentioned() { logged b limited || says limited ib2roce doctor -d softib0/ib0.8001; }
child 0
bridge b -d softib0/ib0.8001 239.1.1.2
expect "it joins on a child interface" joined b
partitions "$default" "Feed=0x0001, ipoib : SELF=full;"
expect "it waits once the partition is gone" within 60 logged b 'waiting for'
expect "a missing partition is named" logged b 'waiting for.*(P_Key|partition)'
expect "and not the call that failed for it" not logged b rdma_init_qp_attr
expect "doctor sees it too" says 'PROBLEM|P_Key' ib2roce doctor -d softib0/ib0.8001
expect "it returns as a limited member" \
    rejoins b partitions "$default" "Feed=0x0001, ipoib : ALL=limited, SELF=full;"
expect "limited membership is mentioned" limited_is_mentioned
stop b
ip link delete ib0.8001

ip -batch - <<END
address flush dev ib0
link set ib0 down
link add bond0 type bond mode active-backup miimon 100
link set ib0 master bond0
link set $(interface_of 5) master bond0
address add 203.0.113.10/24 dev bond0
link set bond0 up
END
within 60 ping -c 1 -W 1 203.0.113.11
bridge b 239.1.1.2
expect "it joins on a bond" joined b
active=$(grep -q 'Active Slave: ib0$' /proc/net/bonding/bond0 && echo 0 || echo 5)
expect "it follows an IPoIB bond to its other port" rejoins b cable "$active" 0
expect "packets cross there" both_ways 239.1.1.2
cable "$active" 1
expect "it is back once both cables are" joined b 2
expect "and packets cross" both_ways 239.1.1.2
expect "it ends well" stop b
