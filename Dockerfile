FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/jobrelay \
    && /opt/jobrelay/bin/pip install --no-cache-dir -c constraints.txt '.[msk,traces]'

FROM python:3.11-slim
COPY --from=build /opt/jobrelay /opt/jobrelay
RUN useradd --uid 10001 --create-home jobrelay
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/jobrelay
ENV PATH=/opt/jobrelay/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    JOBRELAY_SERVER__HOST=0.0.0.0
EXPOSE 8700
ENTRYPOINT ["jobrelay"]
CMD ["serve"]
