# One partition: an active peer and a standby on PostgreSQL, behind one Service.
# docs/how-to/operate/containers.md makes the two Secrets.
apiVersion: v1
kind: Service
metadata:
  name: fednode
spec:
  selector:
    app.kubernetes.io/name: fednode
  ports:
    - {name: peers, port: 7401, targetPort: peers}
    - {name: api, port: 7402, targetPort: api}
    - {name: web, port: 7443, targetPort: web}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fednode
spec:
  serviceName: fednode
  replicas: 2
  # The standby is never ready, so an ordered start or a rolling update would wait for ever.
  podManagementPolicy: Parallel
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      app.kubernetes.io/name: fednode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fednode
    spec:
      automountServiceAccountToken: false
      # The Service's name would otherwise put FEDNODE_PORT and its like among the settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: fednode
      containers:
        - name: peer
          # Replace this with the image that you built from deploy/Dockerfile.
          image: registry.example/fednode:0.1.0
          args: [--standby]
          env:
            - {name: PEER_SEED, value: /srv/seed}
            - {name: FEDNODE_PASSPHRASE_FILE, value: /srv/secrets/passphrase}
            - {name: FEDNODE_LOG_FORMAT, value: json}
            - {name: FEDNODE_METRICS_LISTEN, value: "0.0.0.0:7403"}
          ports:
            - {name: peers, containerPort: 7401}
            - {name: api, containerPort: 7402}
            - {name: web, containerPort: 7443}
            - {name: metrics, containerPort: 7403}
          # Only the writer listens, so only it gets traffic. A liveness probe would kill the standby.
          readinessProbe:
            tcpSocket: {port: api}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: seed, mountPath: /srv/seed, readOnly: true}
            - {name: secrets, mountPath: /srv/secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/fednode}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # 288 is 0440.
        - name: seed
          secret: {secretName: fednode-directory, defaultMode: 288}
        - name: secrets
          secret: {secretName: fednode-passphrase, defaultMode: 288}
        - name: state
          emptyDir: {}
        - name: tmp
          emptyDir: {}
