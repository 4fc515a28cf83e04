# shellcheck shell=bash disable=SC2154
# fabric: manual
# The MGID formats, one-way groups, the headers on the wire, two bridges, and leaving.

# Without the first, OpenSM refuses the formats IPv4 and IPv6. Without the second, it ignores sl=.
printf 'ipoib_mcgroup_creation_validation FALSE\nqos TRUE\n' >opensm.conf
partitions 'Default=0x7fff, ipoib, sl=2, TClass=40, FlowLabel=7 : ALL=full;'
fabric cas=6
groups=(239.1.1.1/RDMA 239.1.1.2/PORT 239.1.1.3/IPv4 239.1.1.4/IPv6 239.1.1.5/IB)

reaches_mckey() {
    start mckey 1 stdbuf -oL mckey -m 239.1.1.1 -b 203.0.113.11 -C 10
    within 60 logged mckey receiving &&
        ib2roce mcsender -r rxe_b2 "${small[@]}" --count 10 -e sendrate=40 --linger 0s 239.1.1.1 >/dev/null
    finish mckey
}

bridge one --peer 198.51.100.3 "${groups[@]}" -i 239.1.2.1 -o 239.1.2.2 -m '239.1.2.3#106'
expect "it joins" joined one
members
mapfile -t mgids < <(ib2roce check "${groups[@]}" | grep -Eo 'ff1[25]:[0-9a-f:]+' | sort -u)
expect "check names an MGID for each format" [ ${#mgids[@]} = ${#groups[@]} ]
for mgid in "${mgids[@]}"; do
    expect "$mgid is joined as check says" memberships 1 "MGID=$mgid .*JoinState=0x1"
done
expect "-o joins as a send-only full member" memberships 1 'ef01:202 .*JoinState=0x8'
expect "to RoCE" to_roce "${groups[@]}" 239.1.2.1
trace +p
expect "to InfiniBand" to_ib "${groups[@]}" 239.1.2.2 239.1.2.3
trace -p
expect "it sends with hop limit 1 and the group's SL, class and label" \
    says 'softib0: .* sl=2 .*ef01:102 hop=1 tclass=40 flow=7' dmesg
expect "a TOS replaces the class" says 'softib0: .*ef01:203 hop=1 tclass=106' dmesg
arrives=none expect "-i does not cross to InfiniBand" to_ib 239.1.2.1
arrives=none expect "-o does not cross to RoCE" to_roce 239.1.2.2
ib='-e sendlen=4096' roce='-e sendlen=4096' \
    expect "4096 bytes cross although IPoIB has 2048" both_ways 239.1.1.1/RDMA 239.1.1.2
expect "the RDMA format reaches mckey" reaches_mckey

second_port
bridge two -d softib5 -r rxe_b3 --peer 198.51.100.1 239.1.1.2
expect "a second bridge joins" joined two
expect "two bridges deliver each packet" to_ib 239.1.1.2
expect "twice, and no more" logged listener "20 received, 0 missing, 20 duplicates"
for name in one two; do
    expect "bridge $name knows the other's marker" says bridged_marker ctl $name drops
done

stop two KILL
expect "it ends well" stop one
expect "no membership outlives a bridge" within 60 memberships 0
