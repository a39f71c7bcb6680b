# The POD_TEMPLATE of kubernetes.conf. The claim is one of the CVMFS CSI driver's.
apiVersion: v1
kind: Pod
spec:
  containers:
    - volumeMounts:
        - name: cvmfs
          mountPath: /cvmfs
          readOnly: true
          mountPropagation: HostToContainer
  volumes:
    - name: cvmfs
      persistentVolumeClaim:
        claimName: cvmfs
