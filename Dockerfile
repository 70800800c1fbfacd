FROM python:3.11-slim-bookworm

# cpu, or a CUDA build such as cu130.
ARG TORCH=cpu

# The kernels are compiled at first start, for the CPU that the container runs on. KubeRay's probes use wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 bridle \
    && install --directory --owner bridle /home/bridle/.cache

WORKDIR /src
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt uv \
    && uv pip install --no-cache --system --torch-backend "$TORCH" --constraint constraints.txt torch==2.13.0

COPY pyproject.toml README.md ./
COPY decoding decoding
COPY deployments deployments
COPY model model
RUN pip install --no-cache-dir --constraint constraints.txt .

# GKE mounts the GPU's driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

USER 1000
WORKDIR /home/bridle
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
# No ENTRYPOINT, so that `ray start` can take this command's place.
CMD ["bridle", "serve", "--host", "0.0.0.0"]
