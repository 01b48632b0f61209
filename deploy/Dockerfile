# From the repository's root:  docker buildx build --load -f deploy/Dockerfile --target cpu .  (or cuda)
# docs/deploy.md shows a build with no network.

# Both need the same version of Python, and the second also its headers and a C++20 compiler.
ARG BASE_IMAGE=python:3.11-slim-bookworm
ARG BUILD_IMAGE=python:3.11-bookworm
# A folder of the repository that `make wheels` has filled. With one, pip asks no index.
ARG WHEELS=

# COPY must copy something, so with no wheels it takes a file that pip ignores.
FROM scratch AS wheels
ARG WHEELS
COPY ${WHEELS:-constraints.txt} /

# Only a change to these lists installs the packages again.
FROM $BASE_IMAGE AS requirements
WORKDIR /lists
COPY pyproject.toml constraints.txt scripts/requirements.py ./
RUN python3 requirements.py run >run.txt && python3 requirements.py build >build.txt

FROM $BUILD_IMAGE AS tools
ARG WHEELS
ENV PATH=/opt/twinpool/bin:$PATH
COPY --from=requirements /lists/build.txt /lists/
RUN --mount=from=wheels,target=/wheels python3 -m venv /opt/twinpool \
    && pip install --no-cache-dir ${WHEELS:+--no-index} -f /wheels -r /lists/build.txt
WORKDIR /source

# The kernels and the Python code are built apart, so that a change to the code compiles nothing.
FROM tools AS kernels
COPY CMakeLists.txt ./
COPY kernels/cpu kernels/cpu
RUN cmake -G Ninja -B build -DCMAKE_BUILD_TYPE=Release \
        -DPython_EXECUTABLE=/opt/twinpool/bin/python -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" \
    && cmake --build build \
    && cmake --install build --strip --prefix /out"$(echo /opt/twinpool/lib/python*/site-packages)"

FROM tools AS code
RUN --mount=target=/source pip install --no-cache-dir --no-index --no-deps --no-build-isolation \
    --config-settings=wheel.cmake=false --config-settings=build-dir=/tmp/build --root /out .

# Triton compiles its link to the driver when it first runs, so this image keeps the compiler.
FROM $BUILD_IMAGE AS cuda
ARG WHEELS
ENV PATH=/opt/twinpool/bin:$PATH
COPY --from=requirements /lists/run.txt /lists/constraints.txt /lists/
COPY deploy/install.sh /lists/
RUN --mount=from=wheels,target=/wheels sh /lists/install.sh
RUN python -c 'import torch; assert torch.version.cuda, "this torch is a CPU build; see docs/deploy.md"'
COPY --from=kernels /out /
COPY --from=code /out /
ENV HF_HOME=/models/hub TWINPOOL_CACHE=/models/twinpool PYTHONUNBUFFERED=1
ENV TWINPOOL_REQUIRE_GPU=1 TRITON_CACHE_DIR=/models/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001
WORKDIR /home/twinpool
EXPOSE 8000
CMD ["twinpool", "serve", "--host", "0.0.0.0"]

FROM $BASE_IMAGE AS cpu
ARG WHEELS
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/twinpool/bin:$PATH
COPY --from=requirements /lists/run.txt /lists/constraints.txt /lists/
COPY deploy/install.sh /lists/
RUN --mount=from=wheels,target=/wheels sh /lists/install.sh
COPY --from=kernels /out /
COPY --from=code /out /
ENV HF_HOME=/models/hub TWINPOOL_CACHE=/models/twinpool PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/twinpool
EXPOSE 8000
CMD ["twinpool", "serve", "--host", "0.0.0.0"]
