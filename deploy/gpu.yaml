# serve_config.yaml, changed for a GPU in each model replica. Run it with `serve run deploy/gpu.yaml`.
# It has not been run on a GPU, so its numbers are a starting point. docs/models.md explains them.
proxy_location: EveryNode

http_options:
  host: 127.0.0.1 # 0.0.0.0 takes requests from other machines; set BRIDLE_API_KEY on every node first
  port: 8000

applications:
  - name: bridle
    route_prefix: /
    import_path: deployments.graph:build

    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      blocklist: [] # absolute paths of list files, present on every node
      device: cuda # fails to start if torch cannot use the GPU, where auto would fall back to the CPU
      precision: auto # bfloat16, or float16 on a card older than Ampere
      sampler: inline # a call to another process can take as long as a step on a GPU
      max_batch_size: 128
      request_timeout: 600
      # By default the KV cache takes half of the memory that the weights leave. To give it more:
      # kv_cache_memory: 48GiB

    runtime_env:
      env_vars:
        RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
        RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
        RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
        RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
        RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"

    deployments:
      - name: tokenizer
        ray_actor_options: {num_cpus: 0.1}
        max_ongoing_requests: 4096 # far above a tenant's queue, so that /health and 429s always get through
        max_queued_requests: 4096
        backpressure_config: {status_code: 429, retry_after_s: 1}
        autoscaling_config: {min_replicas: 1, max_replicas: 8, target_ongoing_requests: 64, downscale_delay_s: 600}
        health_check_period_s: 5
        health_check_timeout_s: 20
        graceful_shutdown_timeout_s: 600 # equals request_timeout, since a stream cannot change tokenizer replica
        max_surge_percent: 100

      - name: model
        # Ray's CPUs only place replicas, and limit nothing. These fit a worker of rayservice.yaml, which offers one.
        ray_actor_options: {num_cpus: 0.5, num_gpus: 1}
        max_ongoing_requests: 4096 # Bridle limits each tenant itself; a low limit here lets one shut out the rest
        autoscaling_config:
          min_replicas: 1
          initial_replicas: 1
          max_replicas: 1 # raise it to the number of GPUs
          target_ongoing_requests: 96
          policy: {policy_function: "deployments.model.autoscaling:by_rows"}
          upscale_delay_s: 10
          downscale_delay_s: 300
        health_check_period_s: 5
        health_check_timeout_s: 20
        graceful_shutdown_timeout_s: 60 # streams still running after this move to another replica
        max_surge_percent: 0 # an update stops an old replica first; with spare GPUs, 100 avoids the gap
        # Blocked entries that `serve deploy` can change without a restart. Quote every phrase.
        user_config:
          phrases: []
          token_ids: []
