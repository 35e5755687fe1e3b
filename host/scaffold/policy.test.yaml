# `sutler test` runs these against policy.yaml and the built component.
cases:
  - name: a volume is named after its team
    namespace: {name: shop, labels: {team: web}}
    claim: {name: data, size: 1Gi}
    expect:
      name: web-data-*

  - name: a namespace without a team gets no volume
    namespace: {name: shop}
    expect:
      verdict: deny
      reason: give the namespace a team label
