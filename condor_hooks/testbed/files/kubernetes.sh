#!/bin/bash
# The cluster on the host kube: a real etcd, API server, scheduler and controller manager, and kubelet.py.
#
# usage: kubernetes.sh install PROGRAMS | await | api-server
set -euo pipefail
export PATH=$PATH:/opt/kubernetes/bin KUBECONFIG=/etc/kubernetes/admin
exec 3>&1 >&2

daemon() { setsid "$@" >>"/var/log/${1##*/}.log" 2>&1 </dev/null 3>&- & }

kubeconfig() {
    cat <<END
apiVersion: v1
kind: Config
current-context: testbed
clusters: [{name: testbed, cluster: {server: "https://kube:6443", certificate-authority-data: $(base64 -w0 cert)}}]
contexts: [{name: testbed, context: {cluster: testbed, user: testbed, namespace: condor-hooks}}]
users: [{name: testbed, user: {token: "$1"}}]
END
}

start_api_server() {
    daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 --authorization-mode=RBAC --request-timeout=20m --token-auth-file=tokens \
        --tls-cert-file=cert --tls-private-key-file=key --service-cluster-ip-range=10.96.0.0/24 \
        --service-account-issuer=testbed --service-account-key-file=key --service-account-signing-key-file=key \
        --advertise-address="$(hostname -i)" --kubelet-preferred-address-types=InternalIP \
        --disable-admission-plugins=TaintNodesByCondition
    until kubectl get --raw /readyz &>/dev/null; do sleep 1; done
}

mkdir -p /etc/kubernetes
cd /etc/kubernetes
case $1 in
install) # It prints the bridge's kubeconfig.
    rm -r /etc/condor
    ln -s "$2" /opt/kubernetes
    ln -s /opt/kubernetes/bin/kubectl /usr/local/bin/
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=kube -addext subjectAltName=DNS:kube -keyout key -out cert
    admin=$(openssl rand -hex 16) bridge=$(openssl rand -hex 16)
    printf '%s\n' "$admin,admin,1,system:masters" "$bridge,system:serviceaccount:condor-hooks:condor-hooks,2" >tokens
    kubeconfig "$admin" >admin
    install -D -m 600 admin /root/.kube/config
    kubeconfig "$bridge" >&3
    chmod 700 .
    daemon bash /opt/testbed/kubernetes.sh await
    ;;
await)
    perl -MIO::Socket::INET -e 'IO::Socket::INET->new(LocalPort => 6443, Listen => 1, ReuseAddr => 1)->accept'
    daemon etcd --data-dir=/var/lib/etcd
    start_api_server
    kubectl create namespace condor-hooks
    kubectl label namespace condor-hooks pod-security.kubernetes.io/enforce=restricted
    kubectl create serviceaccount default
    daemon kube-scheduler --kubeconfig=admin --leader-elect=false --secure-port=0
    daemon kube-controller-manager --kubeconfig=admin --leader-elect=false --secure-port=0 \
        --controllers=garbagecollector,resourcequota,persistentvolume-binder
    daemon python3 /opt/testbed/kubelet.py "$(cut -d, -f1 tokens | head -n 1)"
    kubectl apply -f role.yaml
    touch ready
    ;;
api-server) start_api_server ;;
esac
