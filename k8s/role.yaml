# All that the bridge needs in a cluster: kubectl apply --namespace NAMESPACE -f role.yaml
# Give it a namespace of its own, since whoever may create pods there can read all its Secrets.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: condor-hooks
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: condor-hooks
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list]
  # Orders and reports pass through a relay in each pod.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # The status quotes the log of a pod that fails at start-up.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Each Secret belongs to its pod, and the cluster removes it with that.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: condor-hooks
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: condor-hooks
subjects:
  - kind: ServiceAccount
    name: condor-hooks
