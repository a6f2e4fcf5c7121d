# A cluster of two nodes on one Linux host, with or without KVM: docker compose up --detach --wait
# docs/reference/deployment.md has the rest. Further settings, such as those for S3 or PostgreSQL, go in aenv.env.
name: aenv

x-service: &service
  image: aenv
  pull_policy: never
  user: aenv
  restart: unless-stopped
  env_file: [{ path: aenv.env, required: false }]
  logging: { driver: local }
  depends_on:
    secrets: { condition: service_completed_successfully }

x-settings: &settings
  AENV_SCHEDULER_LISTEN: 0.0.0.0:9090
  AENV_SCHEDULER_ADDRESS: scheduler:9090
  AENV_STORE_LISTEN: 0.0.0.0:9091
  AENV_STORE_ADDRESS: store:9091
  AENV_NODE_LISTEN: 0.0.0.0:9092
  AENV_NODE_TRAFFIC_LISTEN: 0.0.0.0:9093
  AENV_NODE_DISK_TRANSPORT: fuse # ublk's devices have no fixed numbers to allow

x-health: &health
  interval: 2s
  start_period: 20m # the first start of a node makes the base image

x-node: &node
  <<: *service
  user: root
  command: [serve, nodelet, --on-stop, pause]
  stop_grace_period: 10m
  depends_on:
    scheduler: { condition: service_healthy }
    store: { condition: service_healthy }
  healthcheck: { <<: *health, test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9092"] }
  # These make a node as mighty as root on the host.
  cap_add: [DAC_READ_SEARCH, NET_ADMIN, SYS_ADMIN, SYS_NICE, SYS_PTRACE, SYS_TIME]
  security_opt: [apparmor=unconfined, seccomp=unconfined, systempaths=unconfined]
  cgroup: private
  # Loop devices and their control, tun, FUSE and KVM. `devices` would fail on a host that lacks one.
  device_cgroup_rules: ["b 7:* rwm", "c 10:237 rwm", "c 10:200 rwm", "c 10:229 rwm", "c 10:232 rwm"]
  volumes: [home:/var/lib/aenv, cache:/var/cache/aenv, /dev:/dev]
  tmpfs: ["/run:exec"]

services:
  # Makes the API key and the cluster's credential, once.
  secrets:
    image: aenv
    build: { context: ., dockerfile: deploy/Dockerfile }
    pull_policy: never
    user: aenv
    network_mode: none
    entrypoint: [python, -c]
    command:
      - |
        from aenv_core import config, credentials
        credentials.api_key(config.load_settings())
        credentials.cluster_token(config.load_settings())
    volumes: &home [home:/var/lib/aenv]

  store:
    <<: *service
    command: [serve, store]
    environment: *settings
    volumes: *home
    healthcheck: { <<: *health, test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9091"] }

  scheduler:
    <<: *service
    command: [serve, scheduler]
    environment: *settings
    volumes: *home
    healthcheck: { <<: *health, test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9090"] }

  gateway:
    <<: *service
    command: [serve, gateway]
    environment: *settings
    volumes: *home
    ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
    depends_on:
      scheduler: { condition: service_healthy }
    healthcheck: { <<: *health, test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8080"] }

  node-1:
    <<: *node
    environment: { <<: *settings, AENV_NODE_ID: node-1, AENV_NODE_ADVERTISE_HOST: node-1 }

  node-2:
    <<: *node
    environment: { <<: *settings, AENV_NODE_ID: node-2, AENV_NODE_ADVERTISE_HOST: node-2 }

volumes:
  home:
  cache:
