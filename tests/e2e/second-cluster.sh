# On the login host: Slurm's database, and a second cluster, beta, whose one node is cn2.
install -d -o nobody /var/lib/mysql /run/mysqld
cat >/tmp/grants.sql <<'END'
CREATE DATABASE IF NOT EXISTS slurm_acct_db;
END
options=(--no-defaults --user=nobody --datadir=/var/lib/mysql --socket=/run/mysqld/mysqld.sock --skip-grant-tables)
setsid mariadbd "${options[@]}" --bind-address=127.0.0.1 --init-file=/tmp/grants.sql &>/var/log/mariadb.log &
until grep -q "ready for connections" /var/log/mariadb.log; do kill -0 $!; sleep 0.1; done

install -m 600 /dev/stdin /etc/slurm/slurmdbd.conf <<'END'
DbdHost=login
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
LogFile=/var/log/slurm/slurmdbd.log
END
slurmdbd
printf 'AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=login\n' >>/etc/slurm/slurm.conf
until sacctmgr -n list cluster; do sleep 0.2; done

mkdir /gpfs/beta
sed -E '/^(NodeName|PartitionName|GresTypes)/d; s/^ClusterName=.*/ClusterName=beta/; s,/slurm(ctl)?d(\.log)?$,&-beta,' \
    /etc/slurm/slurm.conf >/gpfs/beta/slurm.conf
cat >>/gpfs/beta/slurm.conf <<'END'
SlurmctldPort=7817
SlurmdPort=7818
SlurmctldPidFile=/run/slurmctld-beta.pid
SlurmdPidFile=/run/slurmd-beta.pid
NodeName=cn2 CPUs=8 RealMemory=12000
PartitionName=other Nodes=cn2 Default=YES State=UP
END
cp /etc/slurm/cgroup.conf /gpfs/beta/
mkdir /var/lib/slurm/slurmctld-beta
SLURM_CONF=/gpfs/beta/slurm.conf slurmctld

old=$(cat /run/slurmctld.pid)
kill "$old"
while kill -0 "$old" 2>/dev/null; do sleep 0.1; done
rm -f /var/lib/slurm/slurmctld/clustername
slurmctld
until squeue --clusters=demo && squeue --clusters=beta; do sleep 0.2; done
