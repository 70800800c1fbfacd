"""Times OpenVINO GenAI, in a Python that has it. Each line of input has the prompts of one round."""

import json
import sys
import time

import openvino_genai


def main(gguf: str, tokens: str) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    pipeline = openvino_genai.LLMPipeline(gguf, "CPU", scheduler_config=scheduler)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 40, "top_p": 0.9}
    for line in sys.stdin:
        prompts, began = json.loads(line), time.perf_counter()
        pipeline.generate(prompts, max_new_tokens=int(tokens), ignore_eos=True, apply_chat_template=False, **sampling)
        print("tokens/s", len(prompts) * int(tokens) / (time.perf_counter() - began), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
