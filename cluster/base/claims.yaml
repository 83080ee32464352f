# Every pod mounts these, so they need a storage class that many nodes can write to. The cache needs working locks.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: nemoserve-checkpoints}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 500Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: nemoserve-adapters}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: nemoserve-cache}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 500Gi}}
