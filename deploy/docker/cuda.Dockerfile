# For NVIDIA nodes. From the checkout's root:
#   docker build -f deploy/docker/cuda.Dockerfile -t triptych:0.2.0-cuda .
# torch brings its own CUDA libraries, and the container runtime adds the driver.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/triptych
ENV PATH=/opt/triptych/bin:$PATH PIP_NO_CACHE_DIR=1
COPY requirements.lock /
RUN pip install -c /requirements.lock torch && python -c "import torch; assert torch.version.cuda"
COPY . /source
RUN pip install -c /requirements.lock /source

FROM python:${PYTHON}-slim-bookworm
# Triton compiles its launchers as it runs.
# Many Chinese, Japanese and Korean PDFs rely on the reader's fonts.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev fonts-noto-cjk \
    && rm -r /var/lib/apt/lists
RUN useradd --uid 1000 --create-home triptych
COPY --from=build /opt/triptych /opt/triptych
ENV PATH=/opt/triptych/bin:$PATH RAY_USAGE_STATS_ENABLED=0
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Ray would otherwise refuse a node whose image was built on another patch release of Python.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
USER 1000
WORKDIR /home/triptych
EXPOSE 8000 50051
CMD ["triptych", "--help"]
