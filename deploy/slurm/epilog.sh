#!/bin/sh
# A Slurm epilog that drains a node whose GPU went bad during a job. Keep prolog.sh beside it.
"${0%/*}/prolog.sh"
# Slurm drains the node of an epilog that fails, which is needed only if that was not done.
[ $? -le 1 ]
