# shellcheck shell=bash disable=SC2154
# A VLAN, a rename and a link-local address on the RoCE side.

# The kernel fills the GID tables in its own time.
has_gid() { grep -qs "ffff:$2\$" "/sys/class/infiniband/$1/ports/1/gids/"?; }

for n in 1 2; do
    ip link add link b$n name b$n.100 mtu 1500 up type vlan id 100
    ip address add 192.0.2.$n/24 dev b$n.100
done
within 60 has_gid rxe_b1 c000:0201
bridge b -r rxe_b1/b1.100 239.1.1.2
expect "it joins on a VLAN" joined b
start sender 1 ib2roce mcsender "${small[@]}" -e sendlen=2000 239.1.1.2
expect "a VLAN's smaller MTU counts" within 60 says too_big ctl b drops
stop sender KILL
stop b KILL
ip link delete b1.100
ip link delete b2.100

bridge b -r rxe_b3 239.1.1.2
expect "it joins" joined b
expect "it follows an interface that is renamed" rejoins b ip -batch - <<END
link set b3 down
link set b3 name lan0
link set lan0 up
END
stop b

ip -batch - <<END
address flush dev lan0
address add 169.254.7.7/16 dev lan0 scope link
address add 198.51.100.3/24 dev lan0
END
within 60 has_gid rxe_b3 a9fe:0707
settle
bridge b -r rxe_b3 239.1.1.2
expect "it joins with two addresses" joined b
expect "a link-local address is the last choice" \
    says '"address": *"198.51.100.3"' ctl b --json interfaces rxe_b3
expect "it ends well" stop b
