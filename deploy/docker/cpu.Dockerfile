# From the checkout's root:
#   docker build -f deploy/docker/cpu.Dockerfile -t triptych:0.2.0 .
# On x86, PyPI's torch brings several gigabytes of CUDA libraries. To leave them out, give
# TORCH_INDEX the address of PyTorch's index of CPU builds.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/triptych
ENV PATH=/opt/triptych/bin:$PATH PIP_NO_CACHE_DIR=1
ARG TORCH_INDEX=""
COPY requirements.lock /
# torch's dependencies come in the next step, since PyTorch's index lacks their locked versions.
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} --no-deps -c /requirements.lock torch
COPY . /source
RUN pip install -c /requirements.lock /source

FROM python:${PYTHON}-slim-bookworm
# Many Chinese, Japanese and Korean PDFs rely on the reader's fonts.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-noto-cjk \
    && rm -r /var/lib/apt/lists
RUN useradd --uid 1000 --create-home triptych
COPY --from=build /opt/triptych /opt/triptych
ENV PATH=/opt/triptych/bin:$PATH RAY_USAGE_STATS_ENABLED=0
# Ray would otherwise refuse a node whose image was built on another patch release of Python.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
USER 1000
WORKDIR /home/triptych
EXPOSE 8000 50051
CMD ["triptych", "--help"]
