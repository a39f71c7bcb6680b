# A personal condor_master on a host that has Slurm's commands and can reach the pool. $1 is the signing key.
mkdir -p /tmp/provisioner/{log,state}
cd /tmp/provisioner
(umask 077 && echo "$1" >allocations)
cat >condor_config <<END
RELEASE_DIR = /usr
LOG = $PWD/log
LOCK = $PWD/log
RUN = $PWD/log
LOCAL_CONFIG_FILE =
USE_SHARED_PORT = false
COLLECTOR_HOST = ap.testbed.test
TRUST_DOMAIN = testbed.test
include : $2
DAEMON_LIST = MASTER, CONDOR_HOOKS_BRIDGE
CONDOR_HOOKS_STATE_DIR = $PWD/state
CONDOR_HOOKS_SITES = HERE
CONDOR_HOOKS_SITE_HERE_LOGIN_HOSTS = none
CONDOR_HOOKS_SITE_HERE_DIRECTORY = /gpfs/projects/demo/here
CONDOR_HOOKS_SITE_HERE_SCRATCH = /scratch
CONDOR_HOOKS_SITE_HERE_BINDS = /gpfs/projects/demo
CONDOR_HOOKS_SITE_HERE_CONNECTED = true
CONDOR_HOOKS_SITE_HERE_SIGNING_KEY = $PWD/allocations
CONDOR_HOOKS_SITE_HERE_STARTD_CONFIG = /opt/testbed/startd.conf
CONDOR_HOOKS_SITE_HERE_PARTITION = connected
CONDOR_HOOKS_SITE_HERE_NODE_CPUS = 8
CONDOR_HOOKS_SITE_HERE_NODE_MEMORY = 12000
CONDOR_HOOKS_SITE_HERE_NODE_ARCH = $(uname -m)
CONDOR_HOOKS_SITE_HERE_BATCH_POLL_INTERVAL = 1
CONDOR_HOOKS_SITE_HERE_QUEUE_POLL_INTERVAL = 1
CONDOR_HOOKS_SITE_HERE_MIN_IDLE_TIME = 0
CONDOR_HOOKS_SITE_HERE_IDLE_TIMEOUT = 1h
END
CONDOR_CONFIG=$PWD/condor_config condor_master -pidfile "$PWD/pid"
