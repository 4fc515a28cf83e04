# shellcheck shell=bash
# crosses FROM TO WORD
crosses() { settle && tell "$1" "$3" && within 60 logged "$2" "heard $3"; }

bridge b -d softib0 -r rxe_b1 239.1.2.3/RDMA
start ib 1 chat 203.0.113.11 239.1.2.3
start roce 0 chat 198.51.100.2 239.1.2.3
expect "the bridge joins" joined b
expect "the program joins on InfiniBand" within 60 logged ib joined
expect "and on RoCE" within 60 logged roce joined
expect "a line crosses to RoCE" crosses ib roce one
expect "a line crosses to InfiniBand" crosses roce ib two

cable 1 0
tell roce lost
settle
cable 1 1
expect "the program rejoins after a cable pull" within 60 logged ib joined 2
expect "a line crosses again" crosses roce ib three
expect "the one sent meanwhile is lost" not logged ib lost

expect "the bridge rejoins after a restart of OpenSM" rejoins b restart_manager
expect "and so does the program" within 60 logged ib joined 3
expect "a line crosses once more" crosses ib roce four
