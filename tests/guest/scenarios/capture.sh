# shellcheck shell=bash
# A capture of a feed, and of a peer's packets that are dropped. It ends with the bridge's counts and
# the file, for the host to check.

bridge one --peer 198.51.100.2 --feed prices 239.1.1.2 --feed other 239.1.1.3
expect "it joins" joined one

# The bridge's capture thread wakes so often that the guest may never look idle.
thread=$(dirname "$(grep -l ib2roce-capture "/proc/$(<one.pid)/task/"*/comm)")
idle_but_for_it() {
    local state
    read -r _ _ state _ <"$thread/stat"
    if [ "$state" = R ]; then spinning=1 idle; else idle; fi
}
settle() { within 60 idle_but_for_it; }

start capture 0 ib2roce capture --socket /tmp/one.sock prices -w prices.pcapng
expect "the capture begins" within 60 logged capture '^Capturing'
expect "both feeds cross to RoCE" to_roce 239.1.1.2 239.1.1.3
count=1 arrives=none expect "the peer's packet does not cross" to_ib 239.1.1.2
expect "Ctrl-C ends the capture" stop capture INT
expect "it has missed nothing" logged capture ' written, 0 missed$'
expect "the log has the command" logged one 'command: capture --stream prices$'

echo "feeds: $(ctl one --json feeds prices)"
echo "capture: $(od -An -v -tx1 prices.pcapng | tr -d ' \n')"
