# The stack's access entries put each function's role into the group of the same name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-drain
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To name the budget that blocks a pod.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  # To have a budget count a pod that is out of service as gone, so that no other tool takes the next one.
  - {apiGroups: [policy], resources: [poddisruptionbudgets/status], verbs: [patch]}
  # To wait for volumes to detach, except those of the pods that stay.
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # To find the pods that requests reach.
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [httproutes], verbs: [list]}
  # To learn which namespaces ask for a replacement to be started first.
  - {apiGroups: [""], resources: [namespaces], verbs: [list]}
  # To tell each step of a drain in `kubectl describe node`.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # To learn which target groups the load balancer controller manages.
  - {apiGroups: [elbv2.k8s.aws], resources: [targetgroupbindings], verbs: [list]}
  # To raise an alarm when the gate's webhook has gone.
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations], resourceNames: [offramp-gate], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-drain
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offramp-drain}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: offramp-drain}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-reap
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-reap
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offramp-reap}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: offramp-reap}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-audit
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  - {apiGroups: [crd.k8s.amazonaws.com], resources: [eniconfigs], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-audit
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offramp-audit}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: offramp-audit}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: offramp-audit
  namespace: kube-system
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [aws-node], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: offramp-audit
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: offramp-audit}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: offramp-audit}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-gate
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get]}
  # To end a hold by the time that Karpenter stops waiting.
  - {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-gate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offramp-gate}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: offramp-gate}
