# One proxy in front of the Service `vllm`. For more pods, give them all a WEAVER_STORE and a
# WEAVER_SALT_KEY. The image is the one that the Dockerfile builds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weaver
spec:
  replicas: 1
  selector:
    matchLabels: {app: weaver}
  template:
    metadata:
      labels: {app: weaver}
    spec:
      terminationGracePeriodSeconds: 310 # replies have 300 seconds to finish
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: weaver
          image: weaver:0.2.0
          args: [--upstream, "http://vllm:8000", --auto]
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 6
          lifecycle:
            preStop: # until the Service has stopped sending it requests
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: weaver
spec:
  selector: {app: weaver}
  ports:
    - {name: http, port: 8080, targetPort: http}
