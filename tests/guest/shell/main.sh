# shellcheck shell=bash disable=SC2119
# In a guest with --infiniband: brings the fabric up, and runs the program that the arguments name.
# A script called *.sh runs in this shell, and so has the commands of these files.
cd /tmp || exit 125
# shellcheck source=tests/guest/shell/script.sh
. /infiniband/script.sh
# shellcheck source=tests/guest/shell/fabric.sh
. /infiniband/fabric.sh
# shellcheck source=tests/guest/shell/bridge.sh
. /infiniband/bridge.sh

trap conclude EXIT
if [[ $1 == *.sh ]]; then
    script=$1
    shift
    grep -qx '# fabric: manual' "$script" || fabric
    # shellcheck source=/dev/null
    . "$script"
else
    fabric
    "$@"
fi
