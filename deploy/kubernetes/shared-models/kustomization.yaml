# One volume of models for all pods, so that a new one starts in seconds. It needs a storage class
# with ReadWriteMany: name that in claim.yaml, and add `components: [shared-models]` to
# ../kustomization.yaml, after any other component.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]

patches:
  - target: {group: apps}
    patch: |-
      - {op: test, path: /spec/template/spec/volumes/0/name, value: models}
      - op: replace
        path: /spec/template/spec/volumes/0
        value: {name: models, persistentVolumeClaim: {claimName: models}}
