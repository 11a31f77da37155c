# A worker on each node that has the label stressctl=intake. The Service names them all, for a stress
# run with --workers dns:stressctl-workers:12345.
apiVersion: v1
kind: Service
metadata:
  name: stressctl-workers
spec:
  clusterIP: None
  # A worker that cannot start must fail the check, and so must stay in the list.
  publishNotReadyAddresses: true
  # With an address of each family, a worker would be listed twice.
  ipFamilyPolicy: SingleStack
  selector: { app: stressctl-worker }
  ports:
    - { name: clockwork, port: 12345 }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stressctl-workers
spec:
  selector:
    matchLabels: { app: stressctl-worker }
  template:
    metadata:
      labels: { app: stressctl-worker }
    spec:
      nodeSelector: { stressctl: intake }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      automountServiceAccountToken: false
      # As process 1, the worker is deaf to SIGTERM. It has nothing to save.
      terminationGracePeriodSeconds: 1
      securityContext: { fsGroup: 65532 }
      containers:
        - name: worker
          image: stressctl
          args: [worker-cuda, --checksums, --leave-busy, "--listen=0.0.0.0:12345", --secret-file=/secret/secret]
          ports:
            - { name: clockwork, containerPort: 12345 }
          readinessProbe:
            tcpSocket: { port: clockwork }
          resources:
            # All of a node's cards.
            limits: { nvidia.com/gpu: 8 }
          volumeMounts:
            - { name: secret, mountPath: /secret, readOnly: true }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      volumes:
        - name: secret
          secret: { secretName: stressctl, defaultMode: 0440 }
