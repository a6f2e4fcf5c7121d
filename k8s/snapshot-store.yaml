# On its volume. With S3, drop the volume and raise the replicas.
apiVersion: apps/v1
kind: Deployment
metadata: { name: snapshot-store }
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: snapshot-store }
  template:
    metadata:
      labels: { app: snapshot-store }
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
        - name: snapshot-store
          image: aenv
          args: [serve, store]
          envFrom: [configMapRef: { name: aenv }, secretRef: { name: aenv }]
          ports:
            - { name: grpc, containerPort: 9091 }
            - { name: metrics, containerPort: 9100 }
          startupProbe: { httpGet: { path: /livez, port: metrics }, periodSeconds: 2, failureThreshold: 150 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /livez, port: metrics }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: home, mountPath: /var/lib/aenv }]
      volumes:
        - { name: home, persistentVolumeClaim: { claimName: snapshot-store } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: snapshot-store }
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 200Gi }
---
apiVersion: v1
kind: Service
metadata: { name: snapshot-store }
spec:
  selector: { app: snapshot-store }
  ports: [{ name: grpc, port: 9091 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: snapshot-store }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: snapshot-store }
