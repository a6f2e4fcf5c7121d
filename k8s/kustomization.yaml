# kubectl apply -k k8s, after making k8s/secrets.env and naming your image: see docs/reference/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
resources: [namespace.yaml, gateway.yaml, scheduler.yaml, snapshot-store.yaml, nodelet.yaml]

images:
  - { name: aenv, newName: aenv, newTag: 0.1.0 }

# A change to either renames it, which replaces every pod.
secretGenerator:
  - { name: aenv, envs: [secrets.env] }
configMapGenerator:
  - name: aenv
    literals:
      - AENV_SCHEDULER_LISTEN=0.0.0.0:9090
      - AENV_SCHEDULER_ADDRESS=scheduler:9090
      - AENV_STORE_LISTEN=0.0.0.0:9091
      - AENV_STORE_ADDRESS=snapshot-store:9091
      - AENV_NODE_LISTEN=0.0.0.0:9092
      - AENV_NODE_TRAFFIC_LISTEN=0.0.0.0:9093
      - AENV_METRICS_LISTEN=0.0.0.0:9100
      - AENV_NODE_RUNTIME=firecracker
      # The cluster's ranges that are not private, which sandboxes must not reach. This is GKE's for Services.
      - CLUSTER_RANGES=34.118.224.0/20
