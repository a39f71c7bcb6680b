#!/bin/sh
# The job that `condor-hooks trace` sends. It shows where it ran, and that files pass both ways.
uname -n
cat input >copy
