# Three parties on one machine, each with its own PostgreSQL. See docs/how-to/operate/containers.md.
# Keys and passwords are made at first start, and kept in volumes.

x-image: &image
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-password: &password
  <<: *image
  command: [make-password]
  network_mode: none
  environment:
    PEER_PASSWORD_FILE: /srv/password/postgres

x-database: &database
  image: postgres:15
  restart: unless-stopped
  environment:
    POSTGRES_USER: fednode
    POSTGRES_PASSWORD_FILE: /srv/password/postgres
    POSTGRES_INITDB_ARGS: --data-checksums
  healthcheck:
    # Over TCP, since the server that sets up a new database listens only on its socket.
    test: [CMD, pg_isready, -q, -h, 127.0.0.1, -U, fednode]
    interval: 2s
    retries: 60

x-peer: &peer
  <<: *image
  restart: unless-stopped
  stop_grace_period: 30s
  tmpfs: [/tmp]
  healthcheck:
    test: [CMD, fednode, health]
    interval: 10s
    start_period: 60s

x-federation: &federation
  PEER_MEMBERS: bank.example vendor.example notary.example
  PEER_EXCHANGE: /srv/exchange
  FEDNODE_WEB_LISTEN: 0.0.0.0:7443
  PEER_PASSWORD_FILE: /srv/password/postgres

services:
  bank-password:
    <<: *password
    volumes: ["bank-password:/srv/password"]
  bank-database:
    <<: *database
    depends_on:
      bank-password: {condition: service_completed_successfully}
    networks: [bank]
    volumes: ["bank-password:/srv/password:ro", "bank-database:/var/lib/postgresql/data"]
  bank:
    <<: *peer
    depends_on:
      bank-database: {condition: service_healthy}
    networks: [bank, federation]
    volumes: ["bank-password:/srv/password:ro", "bank:/var/lib/fednode", "exchange:/srv/exchange"]
    environment:
      <<: *federation
      PEER_PREFIX: bank.example
      PEER_HOST: bank
      FEDNODE_STORE: postgresql://fednode@bank-database/fednode

  vendor-password:
    <<: *password
    volumes: ["vendor-password:/srv/password"]
  vendor-database:
    <<: *database
    depends_on:
      vendor-password: {condition: service_completed_successfully}
    networks: [vendor]
    volumes: ["vendor-password:/srv/password:ro", "vendor-database:/var/lib/postgresql/data"]
  vendor:
    <<: *peer
    depends_on:
      vendor-database: {condition: service_healthy}
    networks: [vendor, federation]
    volumes: ["vendor-password:/srv/password:ro", "vendor:/var/lib/fednode", "exchange:/srv/exchange"]
    environment:
      <<: *federation
      PEER_PREFIX: vendor.example
      PEER_HOST: vendor
      FEDNODE_STORE: postgresql://fednode@vendor-database/fednode

  notary-password:
    <<: *password
    volumes: ["notary-password:/srv/password"]
  notary-database:
    <<: *database
    depends_on:
      notary-password: {condition: service_completed_successfully}
    networks: [notary]
    volumes: ["notary-password:/srv/password:ro", "notary-database:/var/lib/postgresql/data"]
  notary:
    <<: *peer
    depends_on:
      notary-database: {condition: service_healthy}
    networks: [notary, federation]
    volumes: ["notary-password:/srv/password:ro", "notary:/var/lib/fednode", "exchange:/srv/exchange"]
    environment:
      <<: *federation
      PEER_PREFIX: notary.example
      PEER_HOST: notary
      FEDNODE_STORE: postgresql://fednode@notary-database/fednode

networks:
  federation: {}
  bank: {internal: true}
  vendor: {internal: true}
  notary: {internal: true}

volumes:
  exchange: {}
  bank: {}
  bank-database: {}
  bank-password: {}
  vendor: {}
  vendor-database: {}
  vendor-password: {}
  notary: {}
  notary-database: {}
  notary-password: {}
