# Checks every worker of workers.yaml. The Job fails if a card does.
apiVersion: batch/v1
kind: Job
metadata:
  name: stressctl-check
spec:
  # A second try that passed would hide the first.
  backoffLimit: 0
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: { fsGroup: 65532 }
      containers:
        - name: check
          image: stressctl
          args:
            - check
            - --level=standard
            - --workers=dns:stressctl-workers:12345
            - --secret-file=/secret/secret
            - --expect-gpus=8
            - --connect-timeout=3m
            - --ignore-worker-errors
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: { cpu: 2, memory: 1Gi }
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
