# shellcheck shell=bash disable=SC2034,SC2154
# fabric: manual
# `check --partitions` keeps a bridge that joins first from locking a narrower port out.

# Host 1 has a port of 2048 bytes.
fabric mtus=4096,2048
groups=(239.1.1.1/RDMA 239.1.1.2/PORT 239.1.1.5/IB)

bridge b "${groups[@]}"
expect "the bridge creates the groups" joined b
expect "with its own MTU" memberships 3 'mtu=0x85'
start narrow 1 ib2roce mclisten "${small[@]}" 239.1.1.2
expect "the narrow port cannot join" within 60 logged narrow 'is not joined'
expect "since OpenSM refuses it" within 60 logged sm 'ERR 1B12'
expect "and it never has" not logged narrow 'all groups joined'
stop narrow KILL

# A default OpenSM refuses these two formats, unless they are predefined.
groups+=(239.1.1.3/IPv4 239.1.1.4/IPv6)
ib2roce check --partitions "${groups[@]}" >partitions.conf
cat partitions.conf
expect "the bridge is again the first after a restart" rejoins b restart_manager
expect "OpenSM takes every line" not logged sm 'PARSE (ERROR|WARN)|ERR 73'
ctl b add 239.1.1.3/IPv4 && ctl b add 239.1.1.4/IPv6
expect "it is in each group, at 2048 bytes" within 60 memberships 5 'PortGid=fe80::200:0:ca:1 .*mtu=0x84'
within 60 carrier 1
expect "the narrow port joins, and packets cross" both_ways "${groups[@]}"
expect "it ends well" stop b
