# For Inferentia and Trainium nodes. From the checkout's root:
#   docker build -f deploy/docker/neuron.Dockerfile --build-arg BASE=IMAGE -t triptych:0.2.0-neuron .
# BASE is AWS's pytorch-inference-neuronx image for SDK 2.29; see docs/reference/neuron.md.
# Every node of a Ray cluster needs one Python version, so build the other images with its PYTHON.
ARG BASE

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM ${BASE}
# Many Chinese, Japanese and Korean PDFs rely on the reader's fonts.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-noto-cjk \
    && rm -r /var/lib/apt/lists
COPY --from=build /wheels /wheels
COPY requirements.lock deploy/ray/neuron_constraints.py /wheels/
RUN python /wheels/neuron_constraints.py /wheels/requirements.lock > /wheels/pins \
    && pip install --no-cache-dir --constraint /wheels/pins /wheels/*.whl
RUN getent passwd 1000 || useradd --uid 1000 triptych
RUN install --directory --owner 1000 /home/triptych
ENV HOME=/home/triptych RAY_USAGE_STATS_ENABLED=0
# Ray would otherwise refuse a node whose image was built on another patch release of Python.
ENV RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
USER 1000
WORKDIR /home/triptych
EXPOSE 8000 50051
ENTRYPOINT []
CMD ["triptych", "--help"]
