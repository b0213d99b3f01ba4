FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md constraints.txt ./
COPY src src
COPY events events
COPY scheduler scheduler
COPY workers workers
RUN python -m venv /opt/admitq && /opt/admitq/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home admitq && install -d -o admitq -g admitq /var/lib/admitq
COPY --from=build /opt/admitq /opt/admitq
ENV PATH=/opt/admitq/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
COPY examples examples
USER 10001
CMD ["admitq", "--help"]
