# Checks every node that has the label stressctl=intake. The Job fails if a card does, or if a node
# has no worker of workers.yaml.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stressctl-check
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stressctl-check
rules:
  - { apiGroups: [""], resources: [nodes, pods], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stressctl-check
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stressctl-check }
subjects:
  # The namespace that this file is applied in.
  - { kind: ServiceAccount, name: stressctl-check, namespace: default }
---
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
      serviceAccountName: stressctl-check
      securityContext: { fsGroup: 65532 }
      containers:
        - name: check
          image: stressctl
          command: [check-nodes.sh]
          args:
            - --level=standard
            - --secret-file=/secret/secret
            - --expect-gpus=8
            - --connect-timeout=3m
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
