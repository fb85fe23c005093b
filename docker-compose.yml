# The service and its Redis, for one machine:  BATCHWELL_DATA=/path/to/data docker compose up
name: batchwell

services:
  batchwell:
    build: .
    image: batchwell
    command:
      - serve
      - --listen=0.0.0.0:50051
      - --metrics=0.0.0.0:9090
      - --redis=redis://redis:6379
      - --store=/store
      - --store-size=${BATCHWELL_STORE_SIZE:-10240}
      - --data-root=/data
      # The ports below reach only this machine. Set BATCHWELL_AUTH_TOKEN before you publish them further.
      - --insecure
    environment:
      - HF_TOKEN
      - BATCHWELL_AUTH_TOKEN
      - BATCHWELL_WORKERS
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9090:9090
    volumes:
      - ${BATCHWELL_DATA:-.}:/data:ro
      - store:/store
      - tokenizers:/home/batchwell/.cache
    healthcheck:
      test: [CMD, batchwell, health, --server=127.0.0.1:50051]
      interval: 10s
      timeout: 10s
      start_period: 30s
    depends_on:
      redis:
        condition: service_healthy
    mem_limit: 8g
    init: true
    restart: unless-stopped

  redis:
    image: redis:7-alpine
    # Only a cache: nothing is saved, and the oldest entries make room.
    command: [redis-server, --port, "6379", --save, "", --maxmemory, 2gb, --maxmemory-policy, allkeys-lru]
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 2s
      timeout: 2s
    mem_limit: 3g
    restart: unless-stopped

volumes:
  store:
  tokenizers:
