# Adds the consensus engine to the image that deploy/Dockerfile makes, so build that one first.
FROM golang:1.25-bookworm AS engine
RUN GOBIN=/out CGO_ENABLED=0 go install github.com/cometbft/cometbft/cmd/cometbft@v0.40.0

FROM fednode
COPY --from=engine /out/cometbft /opt/fednode/bin/
COPY prepare.sh /opt/fednode/bin/fednode-prepare
USER root
# A new volume takes the owner of the folder that it is mounted on.
RUN chmod 755 /opt/fednode/bin/fednode-prepare \
 && install -d -o 10001 -g 10001 -m 700 /srv/replica-1 /srv/replica-2 /srv/replica-3 /srv/replica-4 /srv/gateway
USER 10001:10001
EXPOSE 7440 7441 7442
