# Run this before each rollout of relay.yaml. Both read a Secret that you create:
#
#   kubectl create secret generic postern \
#     --from-literal=owner-database-url=postgres://... \
#     --from-literal=database-url=postgres://... \
#     --from-literal=nats-url=nats://...
#   kubectl wait --for=condition=complete --timeout=10m "$(kubectl create -o name -f migrate.yaml)"
#   kubectl apply -f relay.yaml
apiVersion: batch/v1
kind: Job
metadata:
  generateName: postern-migrate-
  labels:
    app.kubernetes.io/name: postern
    app.kubernetes.io/component: migrate
spec:
  # A migration is one transaction, so trying again is always safe.
  backoffLimit: 5
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: postern
        app.kubernetes.io/component: migrate
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: migrate
          image: registry.example.com/postern:VERSION # built from the Dockerfile
          args: [migrate, up]
          env:
            - name: POSTERN_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: postern
                  key: owner-database-url
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
            limits:
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
