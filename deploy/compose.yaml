# Bridle in front of vLLM, on one machine with an NVIDIA GPU. docs/upstream.md explains it.
#   export MODEL=openai/gpt-oss-20b BRIDLE_API_KEY=... BRIDLE_UPSTREAM_API_KEY=...
#   docker compose --file deploy/compose.yaml up
name: bridle

services:
  bridle:
    image: bridle:0.2.0
    build: ..
    command:
      - bridle
      - serve
      - ${MODEL:?name a model on the Hugging Face hub}
      - --host=0.0.0.0
      - --upstream=http://engine:8000
      - --max-batch-size=128 # as the engine's --max-num-seqs
      - --policy=/etc/bridle/policy.yaml
    environment:
      BRIDLE_API_KEY: ${BRIDLE_API_KEY:?set the key that clients must send}
      BRIDLE_UPSTREAM_API_KEY: &engine-key ${BRIDLE_UPSTREAM_API_KEY:?set another key, for the engine}
      HF_TOKEN: # for a gated model
    ports: ["8000:8000"]
    volumes:
      - .:/etc/bridle:ro # The folder is mounted, since a mounted file does not change when an editor replaces it.
      - bridle-cache:/home/bridle/.cache
    shm_size: 1g
    depends_on: [engine] # Bridle answers 503 until the engine has loaded the model.
    stop_grace_period: 600s # Running requests finish first.
    restart: unless-stopped

  # It publishes no port, because whoever reaches the engine gets text that no rule has read.
  engine:
    image: vllm/vllm-openai:v0.36.0
    command: ["${MODEL}", --max-num-seqs=128, --enable-prompt-tokens-details]
    environment:
      VLLM_API_KEY: *engine-key
      HF_TOKEN:
    volumes: ["engine-cache:/root/.cache"]
    shm_size: 8g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    restart: unless-stopped

volumes:
  bridle-cache:
  engine-cache:
