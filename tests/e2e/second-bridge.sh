# A second condor_master on the bridge host, with the same site file and so the same HPC account.
mkdir -p /etc/second-bridge
install -d -o condor /var/second-bridge/{log,lock,spool,run}
cat >/etc/second-bridge/condor_config <<'END'
include : /etc/condor/condor_config
LOCAL_CONFIG_FILE = /etc/second-bridge/local
END
cat >/etc/second-bridge/local <<'END'
MASTER_NAME = second
SHARED_PORT_PORT = 9621
LOG = /var/second-bridge/log
LOCK = /var/second-bridge/lock
SPOOL = /var/second-bridge/spool
RUN = /var/second-bridge/run
CONDOR_HOOKS_BRIDGE_NAME = second
CONDOR_HOOKS_STATE_DIR = /var/lib/second-bridge
CONDOR_HOOKS_JOB_UIDS = 1800000000-1800000999
CONDOR_HOOKS_SITE_DEMO_SITE_NAME = T3_SECOND
END
CONDOR_CONFIG=/etc/second-bridge/condor_config condor_master
