# shellcheck shell=bash
# ib2roce and its tools, for a script in the guest.

# Small rings start quickly under emulation.
small=(-e buffers=2048)

# bridge NAME [OPTION]...: on host 0. It does not wait.
bridge() {
    start "$1" 0 ib2roce -x --socket "/tmp/$1.sock" --recorder off "${small[@]}" "${@:2}"
}

# ctl NAME COMMAND...
ctl() { ib2roce ctl --socket "/tmp/$1.sock" "${@:2}"; }

# joined NAME [TIMES]
joined() { within "${patience:-60}" logged "$1" 'all groups joined' "${2:-1}" && settle; }

# rejoins NAME COMMAND...: all groups are joined once more after the command.
rejoins() {
    local before
    before=$(grep -c 'all groups joined' "$1.log")
    "${@:2}"
    joined "$1" $((before + 1))
}

hears_streams() { tell listener tsi && logged listener "^Total TSIs=$1 "; }

# feed SENDER_HOST SENDER_OPTIONS LISTENER_HOST LISTENER_OPTIONS GROUP...
# Sends ${count:-20} packets to each group, runs $meanwhile, and leaves the listener's report in
# listener.log. It succeeds if all came, or with arrives=none if not one did.
# shellcheck disable=SC2086 # The options are lists of words.
feed() {
    local each=${count:-20} groups=("${@:5}") limit=(--duration 10min) linger=300ms last=sender
    local verdict=0
    [[ $4 != *--nak* ]] || limit=(--until-closed --linger 1min) linger=1min last=listener
    start listener "$3" ib2roce mclisten "${small[@]}" $4 "${limit[@]}" "${groups[@]}"
    # Paused until the switch knows of both joins.
    start sender "$1" ib2roce mcsender "${small[@]}" $2 -e sendrate=0 --count "$each" \
        --linger $linger "${groups[@]}"
    joined listener && joined sender || verdict=1
    # Only a listener that has heard an SPM asks for a first packet that is lost.
    [[ $4 != *--nak* ]] || within 60 hears_streams ${#groups[@]} || verdict=1
    tell sender 'enable sendrate=40'
    ${meanwhile:-true} && within 90 ended $last && settle || verdict=1
    stop listener || [ "${arrives:-all}" = none ] || verdict=1
    stop sender || verdict=1
    grep -h '^Packets' listener.log
    [ "${arrives:-all}" = all ] || each=0
    [ $verdict = 0 ] && logged listener "^Packets.* $((each * ${#groups[@]})) received"
}

# Between InfiniBand host 1 and the RoCE device rxe_b2, with the options in $ib and $roce.
to_roce() { feed 1 "${ib:-}" 0 "-r rxe_b2 ${roce:-}" "$@"; }
to_ib() { feed 0 "-r rxe_b2 ${roce:-}" 1 "${ib:-}" "$@"; }
both_ways() { to_roce "$@" && to_ib "$@"; }
