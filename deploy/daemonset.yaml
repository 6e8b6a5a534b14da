# Profiles every node continuously. Set the image that you built from deploy/Dockerfile, and the
# server's address. For a token: kubectl create secret generic bpfprof --from-file=token
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfprof
spec:
  selector:
    matchLabels:
      app: bpfprof
  template:
    metadata:
      labels:
        app: bpfprof
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: bpfprof
          image: bpfprof
          imagePullPolicy: IfNotPresent
          # The image has no certificates: for https, mount some and add --ca-file.
          # For OTLP, use --otlp URL, and host.name=$(NODE) in OTEL_RESOURCE_ATTRIBUTES.
          args: ["agent", "--push", "http://pyroscope:4040", "--label", "host=$(NODE)", "--metrics", "0.0.0.0:9464"]
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: BPFPROF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: bpfprof
                  key: token
                  optional: true
          ports:
            - name: metrics
              containerPort: 9464
          resources:
            requests:
              cpu: 20m
              memory: 128Mi
          securityContext:
            privileged: true
          volumeMounts:
            - name: spool
              mountPath: /var/lib/bpfprof
      volumes:
        - name: spool
          hostPath:
            path: /var/lib/bpfprof
            type: DirectoryOrCreate
