//! The commands that need no cluster.

use super::*;

const POLICY: &str = "plugins:
  - {name: names, module: naming.wasm, settings: {template: '{namespace.label:team}-{claim}'}}
  - {name: trial, module: naming.wasm, mode: shadow, settings: {template: other}}
  - {name: elsewhere, module: naming.wasm, classes: [slow]}
";

const OBJECTS: &str = "# As people write them.
apiVersion: v1
kind: Namespace
metadata: {name: shop, labels: {team: web}, annotations: }
---
apiVersion: v1
kind: List
items:
  - {apiVersion: apps/v1, kind: Deployment, metadata: {name: passed-over}}
  - apiVersion: storage.k8s.io/v1
    kind: StorageClass
    metadata: {name: fast, annotations: {storageclass.kubernetes.io/is-default-class: 'true'}}
    provisioner: disk.example.com
    parameters: {type: gp3}
";

fn claim(namespace: &str, name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": namespace, "name": name},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    })
}

fn desk() -> Result<Desk> {
    let desk = Desk::new()?;
    desk.write("policy.yaml", POLICY)?;
    desk.write("objects.yaml", OBJECTS)?;
    desk.write("claim.json", claim("shop", "data").to_string())?;
    Ok(desk)
}

#[tokio::test]
async fn explain_shows_each_step_and_the_result() -> Result<()> {
    let desk = desk()?;
    desk.sutler("explain -f objects.yaml claim.json").await?.exits(0).says(&[
        "PersistentVolumeClaim shop/data, of class \"fast\"",
        "names: allow  [",
        "of 250ms",
        "-> \"web-data\"",
        "trial (shadow, no effect): allow",
        "not selected: elsewhere",
        "requiredBytes: 1073741824",
        "kind: PersistentVolume",
    ]);

    // As Windows saves it, and with a claim that is refused.
    let utf16 = format!("\u{feff}{OBJECTS}---\n{}\n", claim("lab", "data")).replace('\n', "\r\n");
    desk.write("windows.yaml", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())?;
    let report =
        desk.sutler("explain -f claim.json -f windows.yaml -o json --extra-create-metadata").await?.exits(1).json()?;
    let (allowed, denied) = (&report["results"][0], &report["results"][1]);
    let name = &allowed["persistentVolume"]["metadata"]["name"];
    assert!(name.as_str().is_some_and(|name| name.starts_with("web-data-")), "{name}");
    assert_eq!(allowed["request"]["parameters"]["csi.storage.k8s.io/pv/name"], *name);
    assert_eq!((&denied["verdict"], &denied["request"]), (&json!("deny"), &Value::Null));
    assert!(denied["notes"].to_string().contains("Namespace was not found"), "{denied}");
    Ok(())
}

#[tokio::test]
async fn bad_input_is_named() -> Result<()> {
    let desk = desk()?;
    desk.write("policy.yaml", "plugins: []")?;
    let bomb: String = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    let sized = |size: &str| claim("shop", "data").to_string().replace("1Gi", size);
    for (words, content, expected) in [
        ("explain -f bad", "kind: Namespace\nmetadata: {name: [".into(), "bad line 2"),
        ("explain -f bad", "metadata: {name: a}".into(), "no `kind`"),
        ("explain -f bad", "kind: namespace".into(), "write its kind as Namespace"),
        ("explain -f bad", sized("1GB"), "spec.resources.requests.storage"),
        ("explain -f bad", OBJECTS.replace("gp3", "3000"), "parameters.type"),
        ("explain -f bad", OBJECTS.into(), "holds no PersistentVolumeClaim"),
        ("explain -f bad", format!("a0: &a0 [x]\n{bomb}"), "bad line"),
        ("explain -f missing", String::new(), "cannot read missing"),
        ("explain elsewhere -f claim.json", String::new(), "elsewhere/policy.yaml"),
        ("diff -f bad", sized("1Gi"), "no claim to replay; 1 skipped"),
        ("test", String::new(), "no *.test.yaml"),
        ("test -f bad", "cases: []".into(), "holds no cases"),
        ("test -f bad", "cases:\n- name: a\n  expect: {nmae: b}".into(), "bad line 3: unknown field `nmae`"),
        ("new My_Plugin", String::new(), "cannot name a plugin"),
        ("build", String::new(), "no Cargo.toml"),
        ("status --wait-for=", String::new(), "16 digits"),
    ] {
        desk.write("bad", content)?;
        desk.sutler(words).await?.exits(2).says(&[expected]);
    }
    desk.write("taken/notes.txt", "")?;
    desk.sutler("new taken").await?.exits(2).says(&["not empty"]);
    desk.sutler("new free").await?.exits(0);
    desk.sutler("build free").await?.exits(2).says(&["rustup target add wasm32-unknown-unknown"]);
    Ok(())
}

#[tokio::test]
async fn a_failing_case_says_what_differs() -> Result<()> {
    let desk = desk()?;
    let cases = "cases:
      - {name: right, namespace: &web {labels: {team: web}}, expect: {name: web-data-*, parameters: {a: null}}}
      - {name: wrong, namespace: *web, class: {parameters: {a: b}}, expect: {name: web-data, size: 2Gi, parameters: {a: null}}}
      - {name: refused, expect: {}}
      - {name: unreleased, release: {}, expect: {verdict: keep}}";
    desk.write("a.test.yaml", cases)?;
    desk.sutler("test").await?.exits(1).says(&[
        "ok    right",
        "name: expected \"web-data\", got \"web-data-",
        "size: expected \"2Gi\", got \"1Gi\"",
        "parameters.a: expected none, got \"b\"",
        "verdict: expected allow, got deny (plugin names: set the team label",
        "no volume to release",
        "1 passed, 3 failed",
    ]);
    Ok(())
}

#[tokio::test]
async fn diff_replays_an_export_of_many_claims() -> Result<()> {
    let desk = desk()?;
    let claims: Vec<_> = (0..2000).map(|n| claim(if n < 1990 { "shop" } else { "lab" }, &format!("c{n}"))).collect();
    desk.write("export.json", json!({"kind": "List", "items": claims}).to_string())?;
    desk.write("policy.yaml", POLICY.lines().take(2).collect::<Vec<_>>().join("\n"))?;
    let ran = desk.sutler("diff -f export.json objects.yaml").await?.exits(1);
    assert!(ran.out.starts_with("PersistentVolumeClaim lab/c1990\n  verdict"), "{}", ran.out);
    ran.says(&["2000 of 2000 would change", " 1990  name", " 10  verdict: allow -> deny", "and 1980 more"]);
    desk.sutler("diff --against . -f claim.json objects.yaml").await?.exits(0).says(&["0 of 1 would change"]);
    Ok(())
}

#[tokio::test]
async fn pack_checks_the_policy_and_minds_the_limits() -> Result<()> {
    let desk = desk()?;
    let packed = desk.sutler("pack").await?.exits(0);
    let config_map: Value = serde_saphyr::from_str(&packed.out)?;
    assert_eq!((config_map["data"]["policy.yaml"].as_str(), packed.err.as_str()), (Some(POLICY), ""));
    assert_eq!(config_map, desk.sutler("pack -o json").await?.json()?);

    desk.write("policy.yaml", POLICY.replace("module: naming", "module: /no/such/folder/naming"))?;
    let by_path =
        desk.sutler("pack -o json").await?.exits(0).says(&["stands in for /no/such/folder/naming.wasm"]).json()?;
    assert_eq!((&by_path["metadata"], &by_path["binaryData"]), (&config_map["metadata"], &Value::Null));

    desk.write("policy.yaml", POLICY.replace("template: other", "template: '{pod}'"))?;
    assert_eq!(desk.sutler("pack").await?.exits(2).says(&["line 3: plugin trial: settings.template"]).out, "");

    desk.write("policy.yaml", POLICY)?;
    desk.write("naming.wasm", padded(1 << 20)?)?;
    desk.sutler("pack").await?.exits(2).says(&["a ConfigMap holds 1 MiB", "Mount naming.wasm"]);
    Ok(())
}

#[tokio::test]
async fn the_schema_and_the_completions_are_printed() -> Result<()> {
    let desk = Desk::new()?;
    assert_eq!(desk.sutler("schema").await?.exits(0).json()?, sutler::policy::schema());
    for shell in ["zsh", "fish", "bash"] {
        let script = desk.sutler(&format!("completions {shell}")).await?.exits(0);
        desk.write("script", script.says(&["preflight", "wait-for", "csi-address"]).out)?;
    }
    desk.write(
        "try",
        "source ./script; COMP_WORDS=(sutler expl); COMP_CWORD=1; _sutler sutler expl sutler; echo ${COMPREPLY[@]}",
    )?;
    assert_eq!(desk.run("/bin/bash", "try").await?.exits(0).out, "explain\n");
    Ok(())
}
