# Replicas behind one DNS name. docs/guides/cluster.md says what to create first.
apiVersion: v1
kind: Service
metadata:
  name: batchwell
spec:
  # Headless, so that trainers see every replica and spread over them.
  clusterIP: None
  selector: {app: batchwell}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell
spec:
  selector:
    matchLabels: {app: batchwell}
  template:
    metadata:
      labels: {app: batchwell}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: batchwell}
      containers:
        - name: batchwell
          image: batchwell:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:50051
            - --metrics=0.0.0.0:9090
            - --data-root=/data
            - --workers=4
          # BATCHWELL_STORE and the credentials for it, if there is a store.
          envFrom:
            - secretRef: {name: batchwell-store, optional: true}
          env:
            - name: BATCHWELL_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: batchwell, key: auth-token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: batchwell, key: hf-token, optional: true}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchwell, key: redis-password}
            - name: BATCHWELL_REDIS
              value: redis://:$(REDIS_PASSWORD)@batchwell-redis:6379
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          # Over HTTP, because the kubelet's gRPC probe can't do TLS.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: scratch, mountPath: /home/batchwell/.cache, subPath: cache}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: batchwell-data, readOnly: true}
        - name: scratch
          emptyDir: {}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchwell
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: batchwell}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchwell
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: batchwell}
