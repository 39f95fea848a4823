# An MLflow server on PostgreSQL, and the training image beside it. See docs/deployment.md.
name: syn2real

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?choose a password, and set POSTGRES_PASSWORD to it}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow]
      interval: 5s
      retries: 20

  mlflow:
    build: {context: .., dockerfile: docker/Dockerfile, target: server}
    restart: unless-stopped
    command:
      - mlflow
      - server
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=/artifacts
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*,${MLFLOW_EXTRA_HOSTS:-localhost}
    environment:
      PGPASSWORD: *password
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]  # the server has no login
    volumes: [artifacts:/artifacts]
    depends_on:
      postgres: {condition: service_healthy}

  train:
    profiles: [train]
    build: {context: .., dockerfile: docker/Dockerfile, target: train}
    user: ${SYN2REAL_USER:-1000}
    init: true
    shm_size: 2gb  # for the data loaders' workers
    stop_grace_period: 1m  # time to save and register a checkpoint
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
    volumes: ["${SYN2REAL_WORK:-..}:/work"]
    depends_on: [mlflow]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  database:
  artifacts:
