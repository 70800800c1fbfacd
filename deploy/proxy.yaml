# `bridle proxy` on a Ray cluster: `serve deploy deploy/proxy.yaml`. docs/proxy.md explains it.
proxy_location: EveryNode

http_options:
  host: 127.0.0.1 # 0.0.0.0 takes requests from other machines; set BRIDLE_API_KEY on every node first
  port: 8000

applications:
  - name: bridle-proxy
    route_prefix: /
    import_path: deployments.proxy.replica:build

    # The flags of `bridle proxy`, with underscores. Set the API's key as BRIDLE_UPSTREAM_API_KEY on every node.
    args:
      url: http://127.0.0.1:11434/v1
      blocklist: [] # absolute paths of list files, present on every node; so is `policy`
      request_timeout: 600

    runtime_env:
      env_vars:
        RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
        RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"

    deployments:
      # A replica uses one core, and scales on the number of open requests.
      - name: proxy
        ray_actor_options: {num_cpus: 1}
        max_ongoing_requests: 1024
        max_queued_requests: 1024
        backpressure_config: {status_code: 429, retry_after_s: 1}
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 32
          upscale_delay_s: 10
          downscale_delay_s: 600
        graceful_shutdown_timeout_s: 600 # equals request_timeout, since a stream cannot change replica
        max_surge_percent: 100
        # Blocked entries that `serve deploy` can change without a restart. Quote every phrase.
        user_config:
          phrases: []
