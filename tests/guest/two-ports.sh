# shellcheck shell=bash
# fabric: manual
# Runs its arguments on a host that has both ends of the fabric, softib0 and softib5.

fabric cas=6
second_port && settle && "$@"
