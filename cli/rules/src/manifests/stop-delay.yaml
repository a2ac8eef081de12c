# In a namespace labelled offramp/stop-delay=<1 to 3600>, a new pod that a Service selects goes on serving for that
# many seconds once it is told to stop.
apiVersion: admissionregistration.k8s.io/$VERSION
kind: MutatingAdmissionPolicy
metadata:
  name: offramp-stop-delay
spec:
  failurePolicy: Ignore
  # So that a container which a webhook adds gets the delay too.
  reinvocationPolicy: IfNeeded
  # It runs once for each Service in the pod's namespace. A second match finds nothing left to do.
  paramKind: {apiVersion: v1, kind: Service}
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: offramp/stop-delay, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: runs-until-stopped
      expression: object.spec.restartPolicy == 'Always'
    - name: is-no-mirror
      expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
    # Argo Rollouts, or whoever switches between two versions, pins a Service by one of these hashes, and moves it
    # only once the next version's pods run.
    - name: is-selected
      expression: >-
        has(params.spec.selector) && has(object.metadata.labels)
        && params.spec.selector.exists(key, !(key in ['rollouts-pod-template-hash', 'pod-template-hash']))
        && params.spec.selector.all(key, key in ['rollouts-pod-template-hash', 'pod-template-hash']
        || key in object.metadata.labels && object.metadata.labels[key] == params.spec.selector[key])
  variables:
    - name: label
      expression: namespaceObject.metadata.labels['offramp/stop-delay']
    - name: seconds
      expression: "variables.label.matches('^[0-9]{1,4}$') && int(variables.label) <= 3600 ? int(variables.label) : 0"
    - name: preStop
      expression: "{'sleep': {'seconds': variables.seconds}}"
    # The places of the containers that have no preStop. A native sidecar needs none: it is stopped after these.
    - name: bare
      expression: object.spec.containers.transformList(index, it, !it.?lifecycle.?preStop.hasValue(), index)
    # For a container that a webhook adds it is raised once more, which costs nothing: a grace period is only a limit.
    - name: grace
      expression: object.spec.terminationGracePeriodSeconds + variables.seconds
  mutations:
    # An ApplyConfiguration would fail on any pod that repeats a variable or a port.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.seconds == 0 || size(variables.bare) == 0 ? [] :
          variables.bare.map(index, has(object.spec.containers[index].lifecycle)
            ? JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle/preStop', value: variables.preStop}
            : JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle', value: {'preStop': variables.preStop}})
          + [JSONPatch{op: 'add', path: '/spec/terminationGracePeriodSeconds', value: variables.grace}]
---
apiVersion: admissionregistration.k8s.io/$VERSION
kind: MutatingAdmissionPolicyBinding
metadata:
  name: offramp-stop-delay
spec:
  policyName: offramp-stop-delay
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
