# For KubeRay 1.6 or later. Build the image, and make the Secret that holds the API key:
#   kubectl create secret generic bridle --from-literal=api-key=...
# Everything after `serveConfigV2` is serve_config.yaml; edit that, then run `make deploy/rayservice.yaml`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: bridle
spec:
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token} # Every replica opens a port that unpickles what it gets.
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # Replicas run on the workers.
      template:
        spec:
          securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: head
              image: &image bridle:0.1.0
              env: &environment
                - name: BRIDLE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: bridle, key: api-key}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
    workerGroupSpecs:
      - groupName: workers
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {num-cpus: "1"} # With the config's reservations, one or two model replicas a pod.
        template:
          spec:
            securityContext: *unprivileged
            containers:
              - name: worker
                image: *image
                env: *environment
                resources: # GPU: add nvidia.com/gpu: 1 to both.
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
  serveConfigV2: |
    # For `serve run serve_config.yaml` and `serve deploy serve_config.yaml`. docs/deploying.md explains it.
    proxy_location: EveryNode

    http_options:
      host: 0.0.0.0
      port: 8000

    applications:
      - name: bridle
        route_prefix: /
        import_path: deployments.graph:build

        # The flags of `bridle serve`, with underscores. Changing one replaces every replica.
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          blocklist: [] # absolute paths of list files, present on every node
          device: auto # stays on the CPU unless the model's ray_actor_options below have num_gpus: 1
          precision: auto # int8 is the fastest on a CPU
          sampler: deployment # on a GPU use inline, which sends no logits, and delete the sampler's entry below
          # On a GPU use 128 or more, and raise the model's max_ongoing_requests, max_queued_requests and
          # target_ongoing_requests below in proportion.
          max_batch_size: 32
          request_timeout: 600

        # These speed up calls between deployments. docs/performance.md explains each one.
        runtime_env:
          env_vars:
            RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
            RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
            RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
            RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
            RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"

        deployments:
          # The tokenizer mostly relays text, so it scales on the number of open requests.
          - name: tokenizer
            ray_actor_options: {num_cpus: 0.1}
            max_ongoing_requests: 4096 # far above the model's queue, so that /health and 429s always get through
            max_queued_requests: 4096
            backpressure_config: {status_code: 429, retry_after_s: 1}
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 256, downscale_delay_s: 600}
            health_check_period_s: 5
            health_check_timeout_s: 20
            graceful_shutdown_timeout_s: 600 # equals request_timeout, since a stream cannot change tokenizer replica
            max_surge_percent: 100

          # The model scales on running and queued requests. The target is below the batch size, so it scales up early.
          - name: model
            # A replica uses all of its node's cores unless the args set `threads`. For a GPU, add num_gpus: 1.
            ray_actor_options: {num_cpus: 0.5}
            max_ongoing_requests: 48 # a batch of 32, plus 16 that wait in the replica for a free row
            max_queued_requests: 256 # for each tokenizer replica; the next request gets a 429
            autoscaling_config:
              min_replicas: 1 # 0 scales to zero, and the first request then waits for the model to load
              initial_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 24
              upscale_delay_s: 10
              downscale_delay_s: 300
            health_check_period_s: 5
            health_check_timeout_s: 20
            graceful_shutdown_timeout_s: 60 # streams still running after this move to another replica
            max_surge_percent: 100 # with GPUs, an update needs spare ones; 0 stops the old replicas first
            # Blocked entries that `serve deploy` can change without a restart. Quote every phrase.
            user_config:
              phrases: []
              token_ids: []

          # A model replica calls the sampler for part of each step, so a target of 0.8 calls means about 80% busy.
          - name: sampler
            ray_actor_options: {num_cpus: 0.1}
            max_ongoing_requests: 64
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 0.8, downscale_delay_s: 300}
            health_check_period_s: 5
            health_check_timeout_s: 10
            graceful_shutdown_timeout_s: 10
            max_surge_percent: 100
