apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailrace
spec:
  replicas: 1
  selector:
    matchLabels: {app: tailrace}
  template:
    metadata:
      labels: {app: tailrace}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false  # they would set TAILRACE_* variables
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # the preStop sleep, then the server's own drain
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tailrace
          image: tailrace:0.1.0  # build it and push it to your registry
          args: [HuggingFaceTB/SmolLM2-360M-Instruct]
          envFrom:
            - secretRef: {name: tailrace}  # TAILRACE_API_KEY, and HF_TOKEN for gated models
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          startupProbe:  # allows 30 minutes to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # lets the Service stop routing here first
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache/models}
            - {name: kernels, mountPath: /cache/kernels}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}  # a persistent claim saves the download on each new pod
        - {name: kernels, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shm  # tensor-parallel ranks talk through shared memory, and a pod has only 64 MB of it
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tailrace
spec:
  selector: {app: tailrace}
  ports:
    - {name: http, port: 8000, targetPort: http}
