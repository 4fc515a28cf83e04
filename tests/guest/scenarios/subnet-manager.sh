# shellcheck shell=bash disable=SC2154
# fabric: manual
# What OpenSM grants, refuses and forgets, and what works without it.

# Host 2 has a port of 2048 bytes.
fabric cas=6 mtus=4096,4096,2048

ib2roce doctor >doctor.log
expect "doctor sees the port" logged doctor softib0
expect "doctor does not take IPoIB's MTU for the groups'" not logged doctor 'only 2048'
ib2roce devices >devices.log
expect "devices lists the assigned GID" logged devices 'fe80::200:0:ca:1'
expect "devices leaves out unassigned GIDs" not logged devices 'fe80::, IB'

bridge b 239.1.1.3/IPv4
expect "the format IPv4 joins, or the log says why not" within 60 logged b 'all groups joined|validation'
stop b

start narrow 2 ib2roce mclisten "${small[@]}" 239.1.1.2
expect "a narrow port creates a group" joined narrow
bridge b 239.1.1.2
expect "the bridge joins it" joined b
roce='-e sendlen=4096' arrives=none expect "packets beyond the group's MTU do not cross" to_ib 239.1.1.2
stop narrow
expect "and are not called forwarded" says too_big ctl b drops
stop b

bridge b -o 239.1.1.4
expect "it joins to send only" joined b
# When this leaves, OpenSM drops the bridge's membership too, and tells nobody.
start own 0 ib2roce mclisten -d softib0 "${small[@]}" 239.1.1.4
expect "a listener joins on the bridge's own port" joined own
stop own
settle
expect "the bridge is a member again" within 120 memberships 1 'ef01:104 .*JoinState=0x8'
expect "-o outlives that listener" to_ib 239.1.1.4
stop b

end_manager() { within 60 says 'Sent=[1-9]' ctl b endpoints && stop sm; }
bridge b -e pgm_nak -e drop=5 239.1.1.2
expect "it joins, to relay NAKs" joined b
count=400 roce=--nak meanwhile=end_manager \
    expect "repair goes on without a subnet manager" to_roce 239.1.1.2
ctl b add 239.1.1.9 >/dev/null
expect "a new group is not joined" within 60 logged b '239.1.1.9.* is not joined'
expect "a subnet manager that has ended is not said to refuse" not logged b 'refused: see its log'
expect "it ends well without one" stop b
