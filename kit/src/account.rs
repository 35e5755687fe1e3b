//! The sidecar's service account, which has only permissions that `deploy/chart/rbac` ships.

use anyhow::{Context, Result};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use serde_json::{Value, json};

use crate::{Rig, until, workspace};

const ACCOUNT: &str = "sidecar";

impl Rig {
    pub(crate) async fn create_account(&self) -> Result<()> {
        self.draft::<ServiceAccount>(ACCOUNT).create().await?;
        let week = json!({"spec": {"expirationSeconds": 7 * 24 * 3600}});
        let issued: Value =
            self.api::<ServiceAccount>().create_subresource("token", ACCOUNT, &Default::default(), &week).await?;
        let token = issued["status"]["token"].as_str().context("the API server issued no token")?;
        self.plane.write_kubeconfig(&self.kubeconfig(), token, &self.name)
    }

    /// The sidecar's user name.
    pub fn account(&self) -> String {
        format!("system:serviceaccount:{}:{ACCOUNT}", self.name)
    }

    /// Gives the sidecar the roles in each `deploy/chart/rbac/<name>.yaml`, and waits until they are in force.
    pub async fn grant(&self, names: &[&str]) -> Result<()> {
        for name in names {
            let path = workspace().join(format!("deploy/chart/rbac/{name}.yaml"));
            let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            for role in serde_saphyr::from_str_multiple::<Value, Vec<_>>(&text)? {
                self.grant_rules(name, role["kind"] == "ClusterRole", &role["rules"]).await?;
            }
        }
        Ok(())
    }

    /// Gives the sidecar a list of RBAC rules, in the whole cluster or in the rig's namespace.
    pub async fn grant_rules(&self, label: &str, cluster_wide: bool, rules: &Value) -> Result<()> {
        let name = self.scoped(label);
        let role = json!({"rules": rules});
        let binding = json!({
            "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": self.name}],
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": if cluster_wide { "ClusterRole" } else { "Role" },
                "name": name,
            },
        });
        if cluster_wide {
            self.draft::<ClusterRole>(&name).with(role).put().await?;
            self.draft::<ClusterRoleBinding>(&name).with(binding).put().await?;
        } else {
            self.draft::<Role>(&name).with(role).put().await?;
            self.draft::<RoleBinding>(&name).with(binding).put().await?;
        }

        let rule = &rules[0];
        let review = json!({"spec": {"user": self.account(), "resourceAttributes": {
            "namespace": self.name,
            "group": rule["apiGroups"][0],
            "resource": rule["resources"][0],
            "name": rule["resourceNames"][0],
            "verb": rule["verbs"][0],
        }}});
        until(&format!("the {label} permissions are in force"), async || {
            let answer = self.draft::<SubjectAccessReview>("").with(review.clone()).create().await?;
            Ok(answer.status.is_some_and(|status| status.allowed))
        })
        .await
    }
}
