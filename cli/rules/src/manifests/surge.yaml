# In a namespace labelled offramp/surge=true, drain may take a pod from its ReplicaSet, so that its replacement starts
# first. In any namespace it may put such a pod back. It can make no other change to a pod.
#
# The policy comes before the right that it narrows. To remove them, delete the ClusterRoleBinding first.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: offramp-surge
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: from-drain
      expression: has(request.userInfo.groups) && 'offramp-drain' in request.userInfo.groups
  # Each list holds the pod as it was, and then as it would be.
  variables:
    - name: labels
      expression: "[oldObject, object].map(pod, pod.metadata.?labels.orValue({}))"
    - name: annotations
      expression: "[oldObject, object].map(pod, pod.metadata.?annotations.orValue({}))"
    - name: owners
      expression: "[oldObject, object].map(pod, pod.metadata.?ownerReferences.orValue([]))"
    - name: controllers
      expression: variables.owners.map(owners, owners.filter(owner, owner.?controller.orValue(false)))
    - name: hashes
      expression: variables.labels.map(labels, labels[?'pod-template-hash'].orValue(''))
    - name: notes
      expression: variables.annotations.map(annotations, annotations[?'offramp/labels'].orValue(''))
    - name: releases
      expression: >-
        variables.hashes[0] != '' && !('pod-template-hash' in variables.labels[1])
        && 'offramp/replaced' in variables.labels[1]
        && variables.notes[1] == '{"pod-template-hash":"' + variables.hashes[0] + '"}'
        && variables.controllers[0].exists(old, old.kind == 'ReplicaSet'
          && variables.controllers[1].exists(new, new.apiVersion == 'apps/v1' && new.kind == 'Deployment'
            && new.name + '-' + variables.hashes[0] == old.name))
    - name: putsBack
      expression: >-
        'offramp/replaced' in variables.labels[0] && !('offramp/replaced' in variables.labels[1])
        && variables.notes[0] == '{"pod-template-hash":"' + variables.hashes[1] + '"}'
        && !('offramp/labels' in variables.annotations[1])
        && size(variables.controllers[1]) == 0
  validations:
    - message: drain may not change a pod's spec
      expression: object.spec == oldObject.spec
    - message: drain may change no other label
      expression: >-
        variables.labels.all(labels, labels.all(key, key in ['pod-template-hash', 'offramp/replaced']
          || variables.labels[0][?key] == variables.labels[1][?key]))
    - message: drain may change no other annotation
      expression: >-
        variables.annotations.all(annotations, annotations.all(key, key == 'offramp/labels'
          || variables.annotations[0][?key] == variables.annotations[1][?key]))
    - message: drain may change no finalizer, no name and no other owner
      expression: >-
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([])
        && object.metadata.?generateName == oldObject.metadata.?generateName
        && variables.owners[0].filter(owner, !owner.?controller.orValue(false))
          == variables.owners[1].filter(owner, !owner.?controller.orValue(false))
    - message: drain may only take a pod from its ReplicaSet, or put it back
      expression: variables.releases || variables.putsBack
    - message: the namespace is not labelled offramp/surge=true
      expression: variables.putsBack || namespaceObject.metadata.?labels[?'offramp/surge'].orValue('') == 'true'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: offramp-surge
spec:
  policyName: offramp-surge
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-surge
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # To see whether a replacement can start, and whether it has.
  - {apiGroups: [apps], resources: [deployments, replicasets], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-surge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offramp-surge}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: offramp-drain}
