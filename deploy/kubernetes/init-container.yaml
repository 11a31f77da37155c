# A pod whose work begins only on cards that pass. Copy the init container into your own.
apiVersion: v1
kind: Pod
metadata:
  name: checked-work
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  initContainers:
    - name: check-gpus
      image: stressctl
      args: [check, --level=quick, --expect-gpus=8]
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        # As many as the work asks for, so that it is handed the same cards.
        limits: { nvidia.com/gpu: 8 }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
  containers:
    - name: work
      image: your-image
      resources:
        limits: { nvidia.com/gpu: 8 }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
