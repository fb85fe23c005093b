# Only a cache, so one pod with no volume will do: losing it slows the replicas and changes no batch.
apiVersion: v1
kind: Service
metadata:
  name: batchwell-redis
spec:
  selector: {app: batchwell-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell-redis
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: batchwell-redis}
  template:
    metadata:
      labels: {app: batchwell-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999}
      containers:
        - name: redis
          image: redis:7-alpine
          args: [--save, "", --maxmemory, 12gb, --maxmemory-policy, allkeys-lru, --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: batchwell, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: "1", memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: batchwell-redis
spec:
  podSelector:
    matchLabels: {app: batchwell-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: batchwell}
      ports:
        - port: 6379
