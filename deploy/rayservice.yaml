# For KubeRay 1.6 or later. Build the image, and make the Secret that holds the API key:
#   kubectl create secret generic bridle --from-literal=api-key=...
# Everything after `serveConfigV2` is serve_config.yaml; edit that, then run `make deploy/rayservice.yaml`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: bridle
spec:
  # After an upgrade, the old cluster must outlive its last request, which can take the config's request_timeout.
  rayClusterDeletionDelaySeconds: 660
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
              image: &image bridle:0.2.0
              env: &environment
                - name: BRIDLE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: bridle, key: api-key}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Serve's proxy and controller read these from here, and never from the config's runtime_env.
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
                - {name: RAY_SERVE_USE_GRPC_BY_DEFAULT, value: "1"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "268435456"}
                - {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "2000"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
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
        maxReplicas: 8 # One for each model replica, and as many again during an update.
        rayStartParams: {num-cpus: "1"} # Room for a model replica, and for five tokenizers or samplers.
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
          # upstream: [http://engine:8000] # vLLM or llama-server runs the model; see docs/upstream.md
          device: auto # stays on the CPU unless the model's ray_actor_options below have num_gpus: 1
          precision: auto # int8 is faster on a CPU, and int4 is smaller still
          sampler: deployment # on a GPU use inline, which sends no logits, and delete the sampler's entry below
          # On a GPU use 128 or more, and raise the model's target_ongoing_requests below in proportion.
          max_batch_size: 32
          request_timeout: 600

        # These speed up calls between deployments. They reach only the replicas from here, so set them in each node's
        # environment too, for the proxy. docs/deploying.md lists that environment.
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
            max_ongoing_requests: 4096 # far above a tenant's queue, so that /health and 429s always get through
            max_queued_requests: 4096
            backpressure_config: {status_code: 429, retry_after_s: 1}
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 256, downscale_delay_s: 600}
            health_check_period_s: 5
            health_check_timeout_s: 20
            graceful_shutdown_timeout_s: 600 # equals request_timeout, since a stream cannot change tokenizer replica
            max_surge_percent: 100

          # The model scales on rows (choices and beams). The target is below the batch size, so it scales up early.
          - name: model
            ray_actor_options: {num_cpus: 0.5} # for a GPU, add num_gpus: 1
            # A replica uses all of its node's cores. Raise this only with `threads` in the args, or with a GPU for each.
            max_replicas_per_node: 1
            max_ongoing_requests: 4096 # Bridle limits each tenant itself; a low limit here lets one shut out the rest
            autoscaling_config:
              min_replicas: 1 # 0 scales to zero, and the first request then waits for the model to load
              initial_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 24
              policy: {policy_function: "deployments.model.autoscaling:by_rows"}
              upscale_delay_s: 10
              downscale_delay_s: 300
            health_check_period_s: 5
            health_check_timeout_s: 20
            graceful_shutdown_timeout_s: 600 # equals request_timeout, so that a change of model cuts no reply short
            max_surge_percent: 100 # an update waits for a spare node; without one, use 0, which stops old replicas first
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
