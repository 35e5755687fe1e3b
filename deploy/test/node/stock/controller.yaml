# A driver's controller with the stock sidecars, for the Kustomize components to work on.
# The driver itself runs on the node, where the test can read its ledger.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: test-csi-controller
spec:
  selector:
    matchLabels: {app: controller}
  template:
    metadata:
      labels: {app: controller}
    spec:
      serviceAccountName: controller
      hostNetwork: true
      volumes:
        - name: socket
          hostPath: {path: /run/csi}
      containers:
        - name: csi-provisioner
          image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
          imagePullPolicy: Never
          args:
            - --csi-address=/csi/csi.sock
            - --http-endpoint=127.0.0.1:8081
            - --leader-election
            # Longer than the test waits, so a sidecar that sat out a dead holder's Lease would fail it.
            - --leader-election-lease-duration=10m
            - --leader-election-renew-deadline=5m
          envFrom: [configMapRef: {name: environment}]
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 8081, path: /readyz}
            periodSeconds: 1
          resources:
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: socket, mountPath: /csi}]
        - name: csi-attacher
          image: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
          imagePullPolicy: Never
          args:
            - --csi-address=/csi/csi.sock
            - --http-endpoint=127.0.0.1:8082
            - --leader-election
            - --leader-election-lease-duration=10m
            - --leader-election-renew-deadline=5m
          envFrom: [configMapRef: {name: environment}]
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 8082, path: /readyz}
            periodSeconds: 1
          resources:
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: socket, mountPath: /csi}]
