# Bridle in front of vLLM, on Kubernetes. It needs no operator. docs/upstream.md explains it.
#   kubectl create secret generic bridle --from-literal=api-key=... --from-literal=engine-key=...
#   kubectl create configmap bridle-policy --from-file=deploy/policy.yaml
# For a gated model, add --from-literal=hf-token=... to the secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bridle-model
data:
  MODEL: openai/gpt-oss-20b
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bridle
spec:
  selector:
    matchLabels: {app: bridle}
  template:
    metadata:
      labels: {app: bridle}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      terminationGracePeriodSeconds: 600 # Running requests finish first.
      containers:
        - name: bridle
          image: bridle:0.2.0
          command:
            - bridle
            - serve
            - $(MODEL)
            - --host=0.0.0.0
            - --upstream=http://engine:8000
            - --max-batch-size=128 # as the engine's --max-num-seqs
            - --policy=/etc/bridle/policy.yaml
          envFrom:
            - configMapRef: {name: bridle-model}
          env:
            - {name: BRIDLE_API_KEY, valueFrom: {secretKeyRef: {name: bridle, key: api-key}}}
            - {name: BRIDLE_UPSTREAM_API_KEY, valueFrom: {secretKeyRef: {name: bridle, key: engine-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: bridle, key: hf-token, optional: true}}}
          ports:
            - {name: http, containerPort: 8000}
          # Not a liveness probe: /health fails while the engine is away, and streams are then waiting for it.
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: policy, mountPath: /etc/bridle}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: policy, configMap: {name: bridle-policy}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: bridle
spec:
  selector: {app: bridle}
  ports:
    - {port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  strategy: {type: Recreate} # A rolling update would wait for a second GPU.
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
    spec:
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.36.0
          args: [$(MODEL), --max-num-seqs=128, --enable-prompt-tokens-details]
          envFrom:
            - configMapRef: {name: bridle-model}
          env:
            - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: bridle, key: engine-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: bridle, key: hf-token, optional: true}}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: {app: engine}
  ports:
    - {port: 8000, targetPort: http}
---
# Whoever reaches the engine gets text that no rule has read, and its key guards only some of its routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: {app: engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: bridle}
