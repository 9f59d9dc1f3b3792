# From the repository's root:
#   docker build -f deploy/Dockerfile -t alh .
#   docker build -f deploy/Dockerfile -t alh-light --target light .    # without the embedded engine

FROM python:3.11-slim AS venv
ENV PIP_NO_CACHE_DIR=1 PATH=/venv/bin:$PATH
WORKDIR /src
RUN python -m venv /venv
COPY constraints.txt ./

FROM venv AS source
COPY pyproject.toml README.md ./
COPY alh alh
COPY dashboards dashboards
COPY deploy/light deploy/light
COPY workloads workloads

FROM source AS build-light
RUN pip install --constraint constraints.txt ./deploy/light

FROM venv AS build-full
# PyPI's torch brings gigabytes of CUDA libraries. Only the embedded engine uses torch, and on the CPU.
RUN pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=source /src /src
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --user-group alh && install --directory --owner alh --group alh /data
# With its home in /tmp, the root file system can be read-only.
ENV PATH=/venv/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
EXPOSE 9464
ENTRYPOINT ["alh"]
CMD ["--help"]

FROM base AS light
COPY --from=build-light /venv /venv

# The last stage is the default.
FROM base AS full
COPY --from=build-full /venv /venv
