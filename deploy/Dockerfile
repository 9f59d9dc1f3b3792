# From the repository's root: docker build -f deploy/Dockerfile -t alh .

FROM python:3.11-slim AS build
ENV PIP_NO_CACHE_DIR=1 PATH=/venv/bin:$PATH
WORKDIR /src
RUN python -m venv /venv
# PyPI's torch brings gigabytes of CUDA libraries. Only the embedded engine uses torch, and on the CPU.
COPY constraints.txt ./
RUN pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY pyproject.toml README.md ./
COPY alh alh
COPY dashboards dashboards
COPY workloads workloads
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group alh && install --directory --owner alh --group alh /data
COPY --from=build /venv /venv
# With its home in /tmp, the root file system can be read-only.
ENV PATH=/venv/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
EXPOSE 9464
ENTRYPOINT ["alh"]
CMD ["--help"]
