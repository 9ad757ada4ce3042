# For NVIDIA nodes. From the checkout's root:
#   docker build -f deploy/docker/cuda.Dockerfile -t triptych:0.1.0-cuda .
# torch brings its own CUDA libraries, and the container runtime adds the driver.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/triptych
ENV PATH=/opt/triptych/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install torch==2.13.0 && python -c "import torch; assert torch.version.cuda"
COPY . /source
RUN pip install /source

FROM python:${PYTHON}-slim-bookworm
# Triton compiles its launchers as it runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists
RUN useradd --uid 1000 --create-home triptych
COPY --from=build /opt/triptych /opt/triptych
ENV PATH=/opt/triptych/bin:$PATH RAY_USAGE_STATS_ENABLED=0
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/triptych
EXPOSE 8000 50051
CMD ["triptych", "--help"]
