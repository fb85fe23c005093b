# The service alone: no torch, and no root.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/batchwell && /opt/batchwell/bin/pip install --no-cache-dir ".[server]" gcsfs s3fs

FROM python:3.11-slim
COPY --from=build /opt/batchwell /opt/batchwell
RUN useradd --uid 10001 --create-home batchwell && install -d -o batchwell /home/batchwell/.cache /data /store
ENV PATH=/opt/batchwell/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 50051 9090
ENTRYPOINT ["batchwell"]
# This refuses to start without a token, client certificates or --insecure.
CMD ["serve", "--listen", "0.0.0.0:50051"]
