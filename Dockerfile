# One image for every node of a cluster. torch brings its own CUDA libraries, so a host needs only NVIDIA's driver.
FROM python:3.14-slim

# torch.compile needs a C++ compiler, and KubeRay's probes need wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /raymill/
COPY src /raymill/src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /raymill/constraints.txt "/raymill[audio,bitsandbytes,onnx,optuna]" \
    && useradd --create-home --uid 1000 ray

USER 1000
WORKDIR /home/ray
COPY ray_jobs ray_jobs
