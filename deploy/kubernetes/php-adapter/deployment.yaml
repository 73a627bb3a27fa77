apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: sessiongate-adapter
          image: sessiongate
          command: [/usr/bin/cp, /usr/share/sessiongate/sessiongate.php, /opt/sessiongate/]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sessiongate-adapter, mountPath: /opt/sessiongate}
      containers:
        - name: app
          env:
            # The empty first entry keeps the directory that PHP scans by default.
            - {name: PHP_INI_SCAN_DIR, value: ":/etc/sessiongate-php"}
          volumeMounts:
            - {name: sessiongate-adapter, mountPath: /opt/sessiongate, readOnly: true}
            - {name: sessiongate-php, mountPath: /etc/sessiongate-php, readOnly: true}
      volumes:
        - name: sessiongate-adapter
          emptyDir: {sizeLimit: 8Mi}
        - name: sessiongate-php
          configMap: {name: sessiongate-php}
