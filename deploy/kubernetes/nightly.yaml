# Each night, checks the idle GPU nodes through workers.yaml, and taints those that fail.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stressctl-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stressctl-nightly
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stressctl-nightly
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stressctl-nightly }
subjects:
  # The namespace that this file is applied in.
  - { kind: ServiceAccount, name: stressctl-nightly, namespace: default }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stressctl-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 50Gi }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: stressctl-nightly
spec:
  schedule: 0 3 * * *
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 3600
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: stressctl-nightly
          securityContext: { fsGroup: 65532 }
          containers:
            - name: check
              image: stressctl
              command: [nightly.sh, /runs]
              args: [--secret-file=/secret/secret, --expect-gpus=8, --connect-timeout=3m]
              terminationMessagePolicy: FallbackToLogsOnError
              resources:
                requests: { cpu: 2, memory: 1Gi }
              volumeMounts:
                - { name: secret, mountPath: /secret, readOnly: true }
                - { name: runs, mountPath: /runs }
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
                seccompProfile: { type: RuntimeDefault }
          volumes:
            - name: secret
              secret: { secretName: stressctl, defaultMode: 0440 }
            - name: runs
              persistentVolumeClaim: { claimName: stressctl-runs }
