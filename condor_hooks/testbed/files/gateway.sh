#!/bin/bash
# Makes this host a gateway: a CE with a batch pool behind it.
#
# usage: gateway.sh credentials | install ISSUER... | real FOLDER | start | slurm
set -euo pipefail
cd /opt/testbed
batch=/etc/condor-batch/condor_config

case $1 in
credentials) # one certificate authority, host certificate and issuer's key serve both gateways
    mkdir -p /etc/grid-security && cd /etc/grid-security
    new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365)
    "${new[@]}" -subj /CN=testbed-ca -keyout ca.key -out ca.pem
    "${new[@]}" -subj /CN=gateway -keyout hostkey.pem -out hostcert.pem -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:false -addext subjectAltName=DNS:ce.testbed.test,DNS:peer.testbed.test
    openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out issuer.key
    ;;
install)
    shift
    for account in alice:1001 vo:1010 special:1011 partner:1012; do
        id "${account%:*}" || useradd --uid "${account#*:}" --create-home "${account%:*}"
    done
    rm -rf /var/{log,spool}/condor /{etc,var/lib,var/log}/condor-batch /etc/condor/config.d/[1-9a-z]*
    install -d -o condor -g condor {/run,/run/lock,/var/log}/condor{,-batch} /var/spool/condor \
        /var/lib/condor-batch/{,spool,execute{,.STARTD,.ARM,.POWER,.MIXED,.FLAT}}
    install -d -m 700 /etc/condor/{passwords,tokens}.d
    install -d /etc/condor-batch/config.d
    cp pool.conf /etc/condor/config.d/10-testbed-pool.conf
    cp gateway.conf /etc/condor/config.d/15-gateway.conf
    cp gateway-router.conf /etc/condor/config.d/18-router.conf
    cp gateway-ce.conf /etc/condor/config.d/20-ce.conf
    cp gateway-routes.conf /etc/condor/config.d/60-routes.conf
    cp gateway-batch.conf $batch
    [[ $(hostname -s) != ce ]] || cp gateway-machines.conf /etc/condor-batch/config.d/20-machines.conf
    echo 'SCITOKENS /.*/ PLUGIN:CONDOR_HOOKS' >/etc/condor/mapfile
    python3 issuer.py trust /var/cache/issuers "$@"
    chown -R condor: /var/cache/issuers
    ;;
real) # HTCondor-CE's own files, from a copy of its source, take the place of the model
    printf "include : $2/config/%s.conf\n" 01-ce-router-defaults 01-pilot-env-defaults >/etc/condor/config.d/18-router.conf
    echo "LOCAL_CONFIG_FILE = /usr/bin/python3 $2/condor_ce_router_defaults|" >>/etc/condor/config.d/18-router.conf
    echo "include : $2/config/02-ce-slurm.conf" >>gateway-slurm.conf
    ;;
start)
    condor-hooks routes render
    CONDOR_CONFIG=$batch condor_master
    condor_master
    ;;
slurm) # a Slurm of the site's own takes the batch pool's place, once the CE has been restarted
    cp gateway-slurm.conf /etc/condor/config.d/30-ce-slurm.conf
    sed "s/@host@/$(hostname -s)/" gateway-cluster.conf >/etc/slurm/slurm.conf
    echo CgroupPlugin=disabled >/etc/slurm/cgroup.conf
    printf 'NodeName=%s Name=gpu Type=%s File=/dev/%s\n' v1 v100 zero a1 a100 zero a1 a100 full >/etc/slurm/gres.conf
    # The blahp keeps Slurm's answers for a minute. That of HTCondor 23 also calls a method that Python 3.12 has lost.
    sed -i 's/^cache_timeout = 60$/cache_timeout = 1/; s/self\.readfp(/self.read_file(/' /usr/libexec/blahp/{slurm_status,blah}.py
    install -d -o munge -g munge /run/munge
    pgrep -x munged || setpriv --reuid=munge --regid=munge --clear-groups munged
    slurmctld -c
    for node in x1 arm1 v1 a1; do
        slurmd -N $node
    done
    ;;
esac
