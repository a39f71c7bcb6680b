# An experiment's pool beside the site's own: another port, trust domain and signing key.
mkdir -p /etc/other-pool/{passwords.d,tokens.d}
install -d -o condor /var/other-pool/{log,lock,spool,run}
(umask 077 && openssl rand -hex 32 >/etc/other-pool/passwords.d/POOL)
cat >/etc/other-pool/condor_config <<'END'
include : /etc/condor/condor_config
LOCAL_CONFIG_FILE = /etc/other-pool/local
END
cat >/etc/other-pool/local <<'END'
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR, SCHEDD
COLLECTOR_HOST = ap.testbed.test:9630
SHARED_PORT_PORT = 9630
TRUST_DOMAIN = other.test
SEC_PASSWORD_DIRECTORY = /etc/other-pool/passwords.d
SEC_TOKEN_SYSTEM_DIRECTORY = /etc/other-pool/tokens.d
LOG = /var/other-pool/log
LOCK = /var/other-pool/lock
SPOOL = /var/other-pool/spool
RUN = /var/other-pool/run
END
CONDOR_CONFIG=/etc/other-pool/condor_config condor_master
