# From the root of a clone: docker build -f deploy/Dockerfile -t fednode .
FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY fednode fednode
ARG EXTRAS=postgresql,s3
RUN python3 -m venv /opt/fednode \
 && /opt/fednode/bin/pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/fednode /opt/fednode
COPY deploy/start.sh /opt/fednode/bin/fednode-start
# A new volume takes the owner of the folder that it is mounted on.
RUN chmod 755 /opt/fednode/bin/fednode-start \
 && groupadd --gid 10001 fednode \
 && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/fednode --shell /usr/sbin/nologin fednode \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/fednode /srv/exchange /srv/password
ENV PATH=/opt/fednode/bin:$PATH FEDNODE_DIR=/var/lib/fednode/peer
USER 10001:10001
WORKDIR /var/lib/fednode
EXPOSE 7401 7402 7443
ENTRYPOINT ["fednode-start"]
