# All the rights that a user of podrun needs, in one namespace. The built-in role `edit` has them too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podrun
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, get, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, get]
  - apiGroups: [""]
    resources: [pods/exec]
    # kubectl tries a WebSocket first, which counts as `get`.
    verbs: [create, get]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [services, secrets]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
