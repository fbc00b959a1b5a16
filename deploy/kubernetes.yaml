# One labelling job on a Dask cluster of its own, for the Dask Kubernetes operator.
# Set the image and the three URLs, and create the two secrets; see docs/deployment.md.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dasklrr
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes: &volumes
        - name: tls
          secret: {secretName: dasklrr-tls, defaultMode: 288} # 0440
      containers:
        - name: job
          image: &image YOUR-REGISTRY/dasklrr:0.1.0
          args:
            - dasklrr
            - label
            - s3://YOUR-BUCKET/X.npy
            - --labels=s3://YOUR-BUCKET/labels.csv
            - --out=s3://YOUR-BUCKET/result.parquet
            - --scheduler=$(DASK_SCHEDULER_ADDRESS)
          env:
            - &config {name: DASK_CONFIG, value: /tls/dask.yaml}
            # The operator's own value would be tcp://.
            - &address {name: DASK_SCHEDULER_ADDRESS, value: "tls://dasklrr-scheduler:8786"}
            # Pods start in any order, and new nodes take minutes.
            - {name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s}
            - {name: DASK_DASKLRR__PATIENCE, value: 900s}
          envFrom: &credentials
            - secretRef: {name: dasklrr-s3}
          volumeMounts: &mounts
            - {name: tls, mountPath: /tls, readOnly: true}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - $(DASK_SCHEDULER_ADDRESS)
                - --nthreads=1
                - --memory-limit=4GB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              env: [*config, *address]
              envFrom: *credentials
              volumeMounts: *mounts
              securityContext: *container-security
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args:
                - dask
                - scheduler
                - --protocol=tls
                - --port=8786
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              env: [*config]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
              volumeMounts: *mounts
              securityContext: *container-security
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dasklrr
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
---
# Only the job's own pods may connect to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dasklrr
spec:
  podSelector: &job-pods
    matchLabels:
      dask.org/cluster-name: dasklrr
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job-pods
