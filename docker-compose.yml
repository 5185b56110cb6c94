# jobrelay with Kafka, PostgreSQL and S3, on one machine.
#
#   echo "JOBRELAY_SECRET_KEY=$(openssl rand -hex 32)" >> .env
#   echo "REPLICATE_API_TOKEN=r8_..." >> .env
#   docker compose up --build --detach
#   docker compose exec jobrelay jobrelay keys create --tenant default
#
# For other providers and settings, write config/jobrelay.toml, and put their secrets in .env.
# The API is then at http://127.0.0.1:8700, and Kafka at 127.0.0.1:9092.
# A lone broker survives a restart but not a power cut: give production three.
name: jobrelay

x-jobrelay: &jobrelay
  build: .
  init: true
  # jobrelay reads jobrelay.toml from its working directory, if it is there.
  # The folder is mounted, because a mounted file would not follow an editor that replaces it.
  working_dir: /etc/jobrelay
  volumes:
    - ./config:/etc/jobrelay:ro
  env_file:
    - path: .env
      required: false
  environment:
    JOBRELAY_SECRET_KEY: ${JOBRELAY_SECRET_KEY:?set it in .env, for example to the output of openssl rand -hex 32}
    JOBRELAY_PUBLIC_URL: ${JOBRELAY_PUBLIC_URL:-}
    JOBRELAY_SERVER__HOST: 0.0.0.0
    JOBRELAY_DATABASE__URL: postgresql://jobrelay:${POSTGRES_PASSWORD:-jobrelay}@postgres:5432/jobrelay
    JOBRELAY_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    JOBRELAY_STORAGE__URL: s3://jobrelay
    JOBRELAY_STORAGE__ENDPOINT: http://s3:8333
    JOBRELAY_STORAGE__REGION: us-east-1
    JOBRELAY_STORAGE__ACCESS_KEY: jobrelay
    JOBRELAY_STORAGE__SECRET_KEY: ${S3_SECRET_KEY:-jobrelay-local}
    REPLICATE_API_TOKEN: ${REPLICATE_API_TOKEN:-}

x-health-timing: &health-timing
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 60s

services:
  jobrelay:
    <<: *jobrelay
    command: [serve]
    restart: unless-stopped
    stop_grace_period: 30s
    ports:
      - 127.0.0.1:8700:8700
    depends_on:
      migrate:
        condition: service_completed_successfully
    healthcheck:
      <<: *health-timing
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8700/readyz')"]

  migrate:
    <<: *jobrelay
    command: [migrate]
    depends_on:
      kafka:
        condition: service_healthy
      postgres:
        condition: service_healthy
      s3:
        condition: service_healthy

  kafka:
    image: apache/kafka:4.2.2
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # Containers and the host reach the broker by different names, so each has a listener.
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      <<: *health-timing
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]

  postgres:
    image: postgres:17.9
    restart: unless-stopped
    volumes:
      - postgres:/var/lib/postgresql/data
    environment:
      POSTGRES_USER: jobrelay
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-jobrelay}
    healthcheck:
      <<: *health-timing
      # Over TCP, since the server that sets up a new volume answers on its socket and then stops.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=jobrelay]

  s3:
    image: chrislusf/seaweedfs:4.46
    restart: unless-stopped
    # Only S3 asks for a key, so the other parts stay on the container's own loopback.
    command:
      - server
      - -s3
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumePreallocate=false
    volumes:
      - s3:/data
    environment:
      AWS_ACCESS_KEY_ID: jobrelay
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-jobrelay-local}
    healthcheck:
      <<: *health-timing
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

volumes:
  kafka:
  postgres:
  s3:
