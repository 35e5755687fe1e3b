#!/usr/bin/env bash
# The quick checks of deploy/ and the workflows. The arguments, if any, are a command that finds and runs a tool.
set -euo pipefail

runner=("$@")
tool() { "${runner[@]}" "$@"; }
fail() {
  echo "check.sh: $*" >&2
  exit 1
}
readonly CHART=deploy/chart ALERTS=deploy/chart/monitoring/alerts.yaml
render() { tool helm template sutler "$CHART" --namespace storage "$@"; }

# Alerts: as a plain file, in their unit tests, as the chart narrows them, and in the manual.
tool promtool check rules "$ALERTS"
tool promtool test rules deploy/test/alerts.yaml
narrowed=$(render --set serviceAccount=a,alerts.enabled=true --show-only templates/alerts.yaml | sed '1,/^spec:/d')
tool promtool check rules /dev/stdin <<<"$narrowed"
[[ $narrowed == *'{namespace="storage"}'* && $narrowed != *'job=~'* ]] || fail "the chart does not narrow the alerts"
sed -n 's/.*- alert: //p' "$ALERTS" | while read -r alert; do
  grep -qx "### $alert" docs/operations.md || fail "docs/operations.md has no section on $alert"
done

# The dashboard's queries, parsed as recording rules.
queries=$(sed -n 's/[$]__rate_interval/5m/g; s/^ *"expr": \(".*"\),$/{record: query, expr: \1},/p' "$CHART/monitoring/dashboard.json")
[[ -n $queries ]] || fail "the dashboard has no queries"
tool promtool check rules --lint=none /dev/stdin <<<"groups: [{name: dashboard, rules: [$queries]}]"

tool helm lint --quiet --strict "$CHART" --values deploy/test/everything.yaml
for values in deploy/drivers/*/sutler.yaml; do
  render --values "$values" >/dev/null
done

# The components leave no stock image, and `combined` no attacher.
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
images() { tool kubectl kustomize "deploy/test/node/$1" | sed -n 's/^ *image: //p' | sort | xargs; }
provisioner=registry.example/sutler/csi-provisioner:v$version
[[ $(images separate) == "${provisioner/provisioner/attacher} $provisioner" ]] || fail "swap gives $(images separate)"
[[ $(images combined) == "$provisioner" ]] || fail "combined gives $(images combined)"

if grep -rE '^ *(tag|newTag|version|appVersion): ' deploy --include '*.yaml' | grep -vE ": v?$version$"; then
  fail "the lines above do not name version $version"
fi
grep -qx "## $version" CHANGELOG.md || fail "CHANGELOG.md has no section on $version"

tool actionlint .github/workflows/*.yaml
