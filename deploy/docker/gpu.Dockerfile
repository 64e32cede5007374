# From the repository's root: docker build -f deploy/docker/gpu.Dockerfile -t gpu-etl:gpu .
# The RAPIDS wheels bring CUDA with them, and the container runtime brings the driver.
FROM python:3.11-slim
# gpu is for CUDA 12, and gpu-cu13 for CUDA 13.
ARG RAPIDS_EXTRA=gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV PATH=${PATH}:/usr/local/nvidia/bin
WORKDIR /src
COPY pyproject.toml README.md ./
COPY gpu_etl gpu_etl
RUN pip install --no-cache-dir ".[s3,${RAPIDS_EXTRA}]" && useradd --uid 10001 --create-home etl
USER 10001
WORKDIR /home/etl
ENTRYPOINT ["gpu-etl"]
