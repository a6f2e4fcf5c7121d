# On SQLite. With AENV_SCHEDULER_DATABASE naming PostgreSQL, drop the volume and raise the replicas.
apiVersion: apps/v1
kind: Deployment
metadata: { name: scheduler }
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: scheduler }
  template:
    metadata:
      labels: { app: scheduler }
    spec:
      automountServiceAccountToken: false
      # A Service named aenv-something would add AENV_* variables that are not settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 900
        fsGroup: 900
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: scheduler
          image: aenv
          args: [serve, scheduler]
          envFrom: [configMapRef: { name: aenv }, secretRef: { name: aenv }]
          ports:
            - { name: grpc, containerPort: 9090 }
            - { name: metrics, containerPort: 9100 }
          startupProbe: { httpGet: { path: /livez, port: metrics }, periodSeconds: 2, failureThreshold: 150 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /livez, port: metrics }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: home, mountPath: /var/lib/aenv }]
      volumes:
        - { name: home, persistentVolumeClaim: { claimName: scheduler } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: scheduler }
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata: { name: scheduler }
spec:
  selector: { app: scheduler }
  ports: [{ name: grpc, port: 9090 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: scheduler }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: scheduler }
