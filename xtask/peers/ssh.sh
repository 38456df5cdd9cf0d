#!/bin/sh
# ssh.sh HOST COMMAND: what Open MPI calls in place of ssh, to start its daemon on the second host.
shift
exec $ENTER_SECOND_HOST sh -c "$*"
