# Four replicas and a gateway on one machine, to try them. See docs/how-to/operate/replicas.md.
# Each has a volume of its own, and only the two steps that prepare them see the owner's home.

x-image: &image
  build: .
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *image
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    lay-out: {condition: service_completed_successfully}

services:
  lay-out:
    <<: *image
    entrypoint: [fednode-prepare]
    command: [lay-out, /srv, --prefix=bank.example, --host=replica-1, --host=replica-2, --host=replica-3, --host=replica-4]
    network_mode: none
    volumes:
      - home:/var/lib/fednode
      - replica-1:/srv/replica-1
      - replica-2:/srv/replica-2
      - replica-3:/srv/replica-3
      - replica-4:/srv/replica-4
  replica-1:
    <<: *replica
    volumes: ["replica-1:/var/lib/fednode"]
  replica-2:
    <<: *replica
    volumes: ["replica-2:/var/lib/fednode"]
  replica-3:
    <<: *replica
    volumes: ["replica-3:/var/lib/fednode"]
  replica-4:
    <<: *replica
    volumes: ["replica-4:/var/lib/fednode"]
  owner:
    <<: *image
    entrypoint: [fednode-prepare]
    command: [gateway, /srv/gateway/peer, "--listen=0.0.0.0:7443", --advertise=localhost]
    depends_on: [replica-1, replica-2, replica-3, replica-4]
    volumes: ["home:/var/lib/fednode", "gateway:/srv/gateway"]
  gateway:
    <<: *image
    command: [gateway]
    restart: unless-stopped
    stop_grace_period: 30s
    depends_on:
      owner: {condition: service_completed_successfully}
    ports: ["127.0.0.1:7443:7443"]
    volumes: ["gateway:/var/lib/fednode"]

volumes:
  home: {}
  replica-1: {}
  replica-2: {}
  replica-3: {}
  replica-4: {}
  gateway: {}
