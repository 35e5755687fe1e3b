use super::*;

const HEAD: &str = "plugins:\n  - name: a\n    module: a.wasm\n";

#[test]
fn errors_give_the_line_and_the_key() {
    for (rest, expected) in [
        ("    setings: {}\n", "line 4: plugins[0].setings: unknown field `setings`"),
        ("    mode: shadw\n", "line 4: plugins[0].mode: unknown variant `shadw`"),
        ("    grants:\n      - secrets\n      - root\n", "line 6: plugins[0].grants[1]: unknown variant `root`"),
        ("    limits:\n      time: 5\n", "line 5: plugins[0].limits.time: \"5\" is not a time"),
        ("    limits:\n      log: 1\n      memory: 1Gi\n", "line 6: plugins[0].limits.memory: 1Gi is not a size"),
        ("    settings: 7\n", "line 4: plugins[0].settings: "),
        ("    module: b.wasm\n", "line 4: duplicate"),
        ("    digest: abc\n", "line 4: plugin a: digest: write sha256:"),
        ("    classes: []\n", "line 4: plugin a: classes: selects nothing"),
        ("    namespaces:\n", "line 4: plugin a: namespaces: selects nothing"),
        ("    namespaces:\n      - ok-*\n      - '*-x'\n", "line 6: plugin a: namespaces[1]: give a name"),
        ("  - name: B\n    module: b\n", "line 4: plugin B: name: use at most"),
        ("  - name: b\n    module: ../b\n", "line 5: plugin b: module: give a file name"),
        ("  - name: b\n", "missing field `module`"),
        ("---\nplugins:\n  - module: b\n    name: a\n", "line 7: plugin a: name: another plugin"),
        ("plugin: []\n", "line 4: plugin: unknown field `plugin`"),
        ("\tmode: shadow\n", "found a tab"),
    ] {
        let error = parse(&format!("{HEAD}{rest}")).unwrap_err().to_string();
        assert!(error.starts_with("policy.yaml line ") && error.contains(expected), "{error}\nlacks {expected}");
    }
}

#[test]
fn only_an_empty_list_means_no_policy() {
    assert!(parse("plugins: []").unwrap().is_empty());
    for text in ["", "# nothing\n", "---\n", "{}", "plugins:\n", "plugins: ~"] {
        assert!(parse(text).unwrap_err().to_string().contains("`plugins: []`"), "{text:?}");
    }
}

#[test]
fn documents_run_in_order() {
    let entries = parse(&format!("---\n{HEAD}---\n# none\n---\nplugins: [{{name: b, module: /b}}]\n...\n")).unwrap();
    assert_eq!(entries.iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["a", "b"]);
}

#[test]
fn a_setting_is_blamed_at_its_line_or_its_nearest_parent() {
    let text = format!("{HEAD}    settings:\n      rules:\n        - max: 1\n        - min: 1\n          max: 0\n");
    let entry = &parse(&text).unwrap()[0];
    for (key, line) in [("settings.rules[1].max", 8), ("settings.rules[0].min", 6), ("settings.x", 4), ("digest", 2)] {
        assert_eq!(
            entry.blame(&text, key, "bad").to_string(),
            format!("policy.yaml line {line}: plugin a: {key}: bad")
        );
    }
}

#[test]
fn selectors_take_names_and_prefixes() {
    let entry = &parse(&format!("{HEAD}    classes: [fast]\n    namespaces: [shop, team-*]\n")).unwrap()[0];
    for (class, namespace, applies) in
        [("fast", "shop", true), ("fast", "team-a", true), ("fast", "shop-a", false), ("slow", "shop", false)]
    {
        assert_eq!(entry.applies_to(class, namespace), applies, "{class} {namespace}");
    }
    assert!(parse(HEAD).unwrap()[0].applies_to("", "any"));
}

#[test]
fn oversized_input_is_refused() {
    let many: String = (0..=MAX_PLUGINS).map(|n| format!("  - {{name: p{n}, module: m}}\n")).collect();
    assert!(parse(&format!("plugins:\n{many}")).unwrap_err().to_string().contains("at most 32 plugins"));

    let level = |n: usize| format!("      l{}: &l{0} [{}]\n", n + 1, format!("*l{n},").repeat(9));
    let aliases = format!("{HEAD}    settings:\n      l0: &l0 x\n{}", (0..12).map(level).collect::<String>());
    let nested = format!("{HEAD}    settings: {{a: {}}}", "[".repeat(50_000));
    let repeated = format!("{HEAD}    settings: {{a: &a {}, b: [{}]}}", "x".repeat(200_000), "*a,".repeat(50));
    for text in [aliases, nested, repeated] {
        assert!(parse(&text).is_err());
    }
}

#[test]
fn no_damage_to_a_file_causes_a_panic() {
    let text = format!("{HEAD}    settings: &s {{a: [1, b]}}\n    limits: {{time: 1s}}\n    classes: [x*]\n");
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..2000 {
        let mut bytes = text.clone().into_bytes();
        for _ in 0..3 {
            let at = random.usize(..bytes.len());
            bytes[at] = random.choice(*b" \n\t-:[]{}&*!|>'\"#?a0").unwrap();
        }
        if let Err(error) = parse(std::str::from_utf8(&bytes).unwrap()) {
            assert!(error.to_string().starts_with(POLICY_FILE), "{error}");
        }
    }
}

#[test]
fn the_published_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/policy.schema.json");
    let current = format!("{:#}\n", schema());
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(path, &current).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == current, "run this test with UPDATE_SCHEMA=1");
}
