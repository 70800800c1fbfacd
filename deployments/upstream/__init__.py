"""Gets tokens from llama-server or vLLM, for the sampler to steer. Start at service.py."""
