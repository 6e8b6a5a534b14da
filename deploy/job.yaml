# Profiles one node for 30 seconds, and leaves the files in its /var/tmp/bpfprof.
# Set nodeName, and the image that you built from deploy/Dockerfile.
apiVersion: batch/v1
kind: Job
metadata:
  name: bpfprof
spec:
  backoffLimit: 0
  template:
    spec:
      nodeName: NODE
      hostPID: true
      restartPolicy: Never
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: bpfprof
          image: bpfprof
          imagePullPolicy: IfNotPresent
          args: ["--duration", "30", "--group-by", "pod,container,process"]
          securityContext:
            privileged: true
          volumeMounts:
            - name: out
              mountPath: /out
      volumes:
        - name: out
          hostPath:
            path: /var/tmp/bpfprof
            type: DirectoryOrCreate
