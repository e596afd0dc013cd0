# From the repository's root: docker build -f k8s/Dockerfile -t IMAGE .
# One image serves the head, the workers and MLflow. PyTorch's wheels bring CUDA with them.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 headrace

WORKDIR /opt/headrace
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY headrace headrace
COPY jobs jobs
COPY models models
COPY pipeline pipeline
RUN pip install --no-cache-dir --constraint constraints.txt '.[server]'

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true
USER 1000
