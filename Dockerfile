# docker build --target serve .      the action service: no torch, no Java
# docker build --target pipeline .   every command, and Spark

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 ORT_DISABLE_TELEMETRY=1
RUN useradd --uid 10001 --create-home reagent && install -d -o reagent /logs /data
WORKDIR /app

FROM base AS pipeline
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md constraints.txt ./
COPY reagent_lite reagent_lite
COPY workflows workflows
RUN pip install -c constraints.txt ".[spark]"
USER 10001
WORKDIR /data
ENTRYPOINT ["reagent-lite"]
CMD ["--help"]

FROM base AS serve
COPY requirements-serve.txt constraints.txt ./
RUN pip install -c constraints.txt -r requirements-serve.txt
COPY pyproject.toml README.md ./
COPY reagent_lite reagent_lite
RUN pip install --no-deps .
USER 10001
VOLUME /logs
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["reagent-lite"]
CMD ["serve", "/models/current", "--host", "0.0.0.0", "--port", "8000", "--log-dir", "/logs"]
