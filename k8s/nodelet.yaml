# On each node that has the label aenv/sandboxes=true.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: nodelet }
spec:
  selector:
    matchLabels: { app: nodelet }
  # One at a time, and the next only when the last can take sandboxes again.
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  minReadySeconds: 10
  template:
    metadata:
      labels: { app: nodelet }
    spec:
      nodeSelector: { aenv/sandboxes: "true" }
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Sandboxes end with the pod, so they are moved or paused first.
      terminationGracePeriodSeconds: 900
      containers:
        - name: nodelet
          image: aenv
          args: [serve, nodelet, --on-stop, drain]
          envFrom: [configMapRef: { name: aenv }, secretRef: { name: aenv }]
          env:
            - { name: AENV_NODE_ID, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: AENV_NODE_ADVERTISE_HOST, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            # From inside a pod, the host and the Services look like the internet unless their addresses are private.
            - { name: HOST_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
            - { name: AENV_NETWORK_DENY, value: "$(HOST_IP),$(CLUSTER_RANGES)" }
          ports:
            - { name: grpc, containerPort: 9092 }
            - { name: traffic, containerPort: 9093 }
            - { name: metrics, containerPort: 9100 }
          # The first start makes the base image. There is no liveness probe, since a restart of the
          # container would end its sandboxes: a nodelet that dies is restarted inside it.
          # Nor is there a readiness probe, which every nodelet would fail while the scheduler is replaced:
          # a rollout deletes all unready pods at once, whatever maxUnavailable says.
          startupProbe:
            { httpGet: { path: /readyz, port: metrics }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360 }
          # For the nodelet and its block servers. It sizes its sandboxes by the whole host.
          resources:
            requests: { cpu: "2", memory: 4Gi }
          securityContext: { privileged: true }
          volumeMounts:
            - { name: home, mountPath: /var/lib/aenv }
            - { name: cache, mountPath: /var/cache/aenv }
            - { name: dev, mountPath: /dev }
          # Its usual place, under /dev, would be the host's.
          terminationMessagePath: /tmp/termination-log
      volumes:
        - { name: home, hostPath: { path: /var/lib/aenv, type: DirectoryOrCreate } }
        - { name: cache, hostPath: { path: /var/cache/aenv, type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev } }
