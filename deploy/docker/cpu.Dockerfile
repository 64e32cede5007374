# From the repository's root: docker build -f deploy/docker/cpu.Dockerfile -t gpu-etl:cpu .
FROM python:3.11-slim
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY gpu_etl gpu_etl
RUN pip install --no-cache-dir -c constraints.txt '.[s3]' && useradd --uid 10001 --create-home etl
USER 10001
WORKDIR /home/etl
ENTRYPOINT ["gpu-etl"]
