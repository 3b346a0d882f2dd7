# A template for --pod-template. podrun adds the command, and what its options give.
apiVersion: v1
kind: Pod
metadata:
  labels:
    # With Kueue, this names the queue. Without it, the label does nothing.
    kueue.x-k8s.io/queue-name: default
spec:
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
  containers:
    - name: trainer
      volumeMounts:
        - name: checkpoints
          mountPath: /checkpoints
  volumes:
    - name: checkpoints
      # With several hosts, the claim must be ReadWriteMany.
      persistentVolumeClaim:
        claimName: checkpoints
