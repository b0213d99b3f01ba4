# A pool on one host. It needs two secrets in .env: docs/deployment.md has the commands.
name: admitq

x-environment: &environment
  ADMITQ_URL: redis://:${REDIS_PASSWORD:?put it in .env, as docs/deployment.md shows}@redis:6379/0

x-admitq: &admitq
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment
  depends_on:
    redis: { condition: service_healthy }

x-health: &health
  interval: 15s
  timeout: 10s
  retries: 3
  start_period: 20s

x-healthz: &healthz
  <<: *health
  test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8322/healthz')"]

services:
  redis:
    image: redis:8
    user: redis
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?put it in .env, as docs/deployment.md shows}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, ping]
      interval: 2s

  # One leads, and the other stands by.
  scheduler:
    <<: *admitq
    command: [admitq, scheduler, --config, examples/compose/pool.toml, --health-port, "8322"]
    deploy: { replicas: 2 }
    environment:
      <<: *environment
      ADMITQ_ARCHIVE: /var/lib/admitq
    volumes:
      - archive:/var/lib/admitq
      - ./examples/compose:/app/examples/compose:ro
    healthcheck: *healthz

  # The resources are declared, since each container would otherwise offer the whole host.
  worker:
    <<: *admitq
    command: [admitq, worker, --resources, cpu=2, --health-port, "8322"]
    deploy: { replicas: 2 }
    stop_grace_period: 2m
    # So that it is stopped first, while a scheduler still records its outcomes.
    depends_on:
      scheduler: { condition: service_started }
    healthcheck: *healthz

  web:
    <<: *admitq
    command: [admitq, web, --host, 0.0.0.0, --port, "8321"]
    environment:
      <<: *environment
      ADMITQ_WEB_TOKEN: ${ADMITQ_WEB_TOKEN:?put it in .env, as docs/deployment.md shows}
      ADMITQ_WEB_READ_TOKEN: ${ADMITQ_WEB_READ_TOKEN:-}
      ADMITQ_ARCHIVE: /var/lib/admitq
    volumes: ["archive:/var/lib/admitq:ro"]
    ports: ["127.0.0.1:${WEB_PORT:-8321}:8321"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8321/healthz')"]

  producer:
    <<: *admitq
    command: [python, examples/compose/producer.py]

volumes:
  redis:
  archive:
