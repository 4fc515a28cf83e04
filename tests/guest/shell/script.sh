# shellcheck shell=bash
# Processes, waiting and verdicts, for a script in the guest.

failures=0
# An input that never ends, since a console quits at the end of its own.
mkfifo silence
exec 8<>silence

# on HOST COMMAND...
on() {
    if [ "$1" = 0 ]; then "${@:2}"; else ip netns exec "h$1" "${@:2}"; fi
}

# start NAME HOST COMMAND...: in the background, with its output in NAME.log.
start() {
    local enter=()
    [ "$2" = 0 ] || enter=(ip netns exec "h$2")
    : >"$1.log"
    [ -p "$1.in" ] || mkfifo "$1.in"
    "${enter[@]}" "${@:3}" <>"$1.in" >>"$1.log" 2>&1 &
    echo $! >"$1.pid"
}

# tell NAME LINE: types it on its standard input.
tell() { echo "$2" 1<>"$1.in"; }

# signal NAME SIGNAL
signal() { kill "-$2" "$(<"$1.pid")" 2>/dev/null; }

ended() { ! signal "$1" 0; }

# finish NAME: waits for it, and returns its status. It is killed after a minute.
finish() {
    local pid
    pid=$(<"$1.pid")
    within "${patience:-60}" ended "$1" || signal "$1" KILL
    rm "$1.pid"
    wait "$pid"
} 2>/dev/null

# stop NAME [SIGNAL]
stop() {
    signal "$1" "${2:-TERM}"
    finish "$1"
} 2>/dev/null

# Unlike sleep, it costs the emulator no new process.
pause() { read -rt "$1" -u 8 || true; }

# within SECONDS COMMAND...: until it succeeds.
within() {
    local end=$((SECONDS + $1)) round=0
    until "${@:2}" >/dev/null 2>&1; do
        if [ $SECONDS -ge $end ]; then
            echo "not within $1 s: ${*:2}"
            return 1
        fi
        # Ever less often, to leave the CPU to what it waits for.
        pause "0.$((++round < 5 ? 1 : round < 15 ? 2 : 5))"
    done
}

# Nothing else in the guest can run, besides $spinning threads that always do.
idle() {
    local running
    IFS=' /' read -r _ _ _ running _ </proc/loadavg
    [ "$running" -le $((1 + ${spinning:-0})) ]
}

# The fabric takes no time, so in an idle guest every packet has arrived, and OpenSM has written
# the switch's table for each join that it has granted.
settle() { within 60 idle; }

# logged NAME PATTERN [TIMES]
logged() { [ "$(grep -Ec -- "$2" "$1.log")" -ge "${3:-1}" ]; }

# says PATTERN COMMAND...
says() { "${@:2}" 2>&1 | grep -Eq -- "$1"; }

not() { ! "$@"; }

# expect WHAT COMMAND...: the script goes on, and fails in the end if the command did.
expect() {
    if "${@:2}"; then
        echo "ok: $1 ($SECONDS s)"
    else
        echo "FAILED: $1 ($SECONDS s)"
        failures=$((failures + 1))
        # Now, since the name may be used again.
        tail -n 25 ./*.log
    fi
}

conclude() {
    local status=$?
    [ $status = 0 ] || tail -n 25 ./*.log
    exit $((status ? status : failures > 0))
}
