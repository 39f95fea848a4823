# Build from the project's folder: docker build --file docker/Dockerfile --tag syn2real .
FROM python:3.14-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/opt/syn2real/constraints.txt
ENV MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
COPY constraints.txt /opt/syn2real/
RUN useradd --create-home --uid 1000 sonar && install -d -o sonar -g sonar /work /artifacts

FROM base AS server
# Versions come from the constraints.
# hadolint ignore=DL3013
RUN pip install mlflow "psycopg2-binary>=2.9,<3"
USER 1000
WORKDIR /work

# torch's Linux wheels carry CUDA's libraries, so the host needs only NVIDIA's driver (580+) and container toolkit.
FROM base AS train
# rasterio's wheel links to libexpat.so.1, which the slim image lacks.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /opt/syn2real/
COPY syn2real /opt/syn2real/syn2real
COPY experiments /opt/syn2real/experiments
RUN pip install "/opt/syn2real[survey,onnx]"
# Caches go to the mounted folder, and torch asks for a user's name, so that any --user works.
ENV HF_HOME=/work/.cache/huggingface XDG_CACHE_HOME=/work/.cache MPLCONFIGDIR=/tmp/matplotlib USER=sonar
USER 1000
WORKDIR /work
ENTRYPOINT ["syn2real"]
