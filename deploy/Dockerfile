# From the repository's root:  docker build -f deploy/Dockerfile --target cpu .   (or cuda)

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/twinpool/bin:$PATH

FROM base AS tools
# Debian's own pip is too old to read PyTorch's index.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
    && python3 -m venv --upgrade-deps /opt/twinpool
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .

FROM tools AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt --index-url "$TORCH_INDEX" torch
COPY . .
RUN pip install -c constraints.txt .

FROM tools AS build-cuda
RUN pip install -c constraints.txt torch
COPY . .
RUN pip install -c constraints.txt . && sh deploy/prebuild-triton.sh

FROM base AS runtime
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home twinpool && install -d -o twinpool /models /secret
ENV HF_HOME=/models/hub TWINPOOL_CACHE=/models/twinpool PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/twinpool
EXPOSE 8000
CMD ["twinpool", "serve", "--host", "0.0.0.0"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/twinpool /opt/twinpool
COPY --from=build-cuda --chown=10001 /opt/triton /opt/triton
ENV TRITON_CACHE_DIR=/opt/triton/cache TRITON_LIBCUDA_PATH=/opt/triton/stub
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=build-cpu /opt/twinpool /opt/twinpool
