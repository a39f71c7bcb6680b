#!/bin/bash
# The host `storage` serves /data by xrootd and by HTTP, both on port 1094, with TLS, tokens and proxies.
# usage: xrootd-storage.sh install | start | stop | proxy NAME
set -euo pipefail
own=/srv/grid-storage
new=(openssl req -x509 -newkey rsa:2048 -nodes -days 365)

case $1 in
install)
    mkdir -p /etc/grid-security/certificates $own && cd /etc/grid-security
    "${new[@]}" -subj /CN=storage-ca -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign,cRLSign
    "${new[@]}" -subj /CN=storage.testbed.test -keyout hostkey.pem -out hostcert.pem -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:false -addext subjectAltName=DNS:storage,DNS:storage.testbed.test
    cp ca.pem "certificates/$(openssl x509 -noout -hash -in ca.pem).0"
    openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out issuer.key
    python3 /opt/testbed/issuer.py trust $own/cache https://vo.testbed.test
    printf '[Issuer vo]\nissuer = https://vo.testbed.test\nbase_path = /data\n' >$own/scitokens.conf
    printf 'u * /data/private l /data rl\nu carol /data/private/carol a\n' >$own/authorization
    echo '"/CN=carol" carol' >$own/grid-mapfile
    chown -R alice: $own host*.pem
    ;;
start)
    XDG_CACHE_HOME=$own/cache setpriv --reuid=alice --regid=alice --clear-groups \
        xrootd -b -c /opt/testbed/xrootd-storage.cfg -s $own/pid -l $own/log </dev/null &>/dev/null
    ;;
stop)
    kill -KILL "$(<$own/pid)"
    while kill -0 "$(<$own/pid)" 2>/dev/null; do sleep 0.05; done
    ;;
proxy)
    cd "$(mktemp -d)"
    new+=(-addext basicConstraints=CA:false -addext keyUsage=critical,digitalSignature,keyEncipherment)
    "${new[@]}" -subj "/CN=$2" -keyout user.key -out user.pem -CA /etc/grid-security/ca.pem -CAkey /etc/grid-security/ca.key
    "${new[@]}" -subj "/CN=$2/CN=1" -keyout key -out cert -CA user.pem -CAkey user.key -days 2 \
        -addext proxyCertInfo=critical,language:id-ppl-inheritAll
    cat cert key user.pem
    ;;
esac
