# Warms the cache at build time. The final image has stock JAX only.
# Build it from the root of this repository, on the hardware that will run it:
#   docker build -f examples/Dockerfile .

FROM python:3.13-slim AS base
RUN python -m venv /opt/venv && /opt/venv/bin/pip install jax
COPY examples /app
WORKDIR /app
ENV JAX_COMPILATION_CACHE_DIR=/app/cache

FROM base AS warm
# In an environment of its own, so that the program does not gain zstandard and with it other keys.
COPY . /src
RUN python -m venv /opt/tool && /opt/tool/bin/pip install /src
RUN /opt/tool/bin/jaxcache warm --python /opt/venv/bin/python --require-platform cpu

FROM base
COPY --from=warm /app/cache /app/cache
CMD ["/opt/venv/bin/python", "train.py"]
