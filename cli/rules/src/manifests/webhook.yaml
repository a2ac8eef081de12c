# To turn the gate off at once: kubectl delete validatingwebhookconfiguration offramp-gate
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: offramp-gate
webhooks:
  - name: evictions.gate.offramp
    clientConfig:
      url: $URL
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    matchConditions:
      - name: not-from-drain
        expression: "!has(request.userInfo.groups) || !('offramp-drain' in request.userInfo.groups)"
  # Karpenter begins to end a Node with this one update. An empty node has no eviction to hold.
  - name: karpenter.gate.offramp
    clientConfig:
      url: $URL
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
    matchConditions:
      - name: not-from-drain
        expression: "!has(request.userInfo.groups) || !('offramp-drain' in request.userInfo.groups)"
      - name: is-deleted
        expression: has(object.metadata.deletionTimestamp)
      - name: sets-karpenters-label
        expression: >-
          [oldObject, object].map(node, has(node.metadata.labels)
          && 'node.kubernetes.io/exclude-from-external-load-balancers' in node.metadata.labels
          && node.metadata.labels['node.kubernetes.io/exclude-from-external-load-balancers'] == 'karpenter')
          == [false, true]
