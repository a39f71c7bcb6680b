#!/bin/sh
# The login shell of a session. sshd calls it with -c and the ForceCommand, which is the session's folder.
exec @python@ -IS @node@/session.py @socket@ "$2"
