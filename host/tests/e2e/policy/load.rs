//! Loading: what is refused and in which words, what the digest covers, and the compiler's bounds.

use std::{io::Write, os::unix::fs::PermissionsExt};

use flate2::{Compression, write::GzEncoder};
use sha2::{Digest, Sha256};

use super::*;

/// `module` with each `from` replaced by a `to` of the same length.
pub fn renamed(mut module: Vec<u8>, from: &str, to: &str) -> Vec<u8> {
    for at in 0..module.len() {
        if module[at..].starts_with(from.as_bytes()) {
            module[at..at + from.len()].copy_from_slice(to.as_bytes());
        }
    }
    module
}

async fn load_module(module: Vec<u8>) -> Result<Policy> {
    let mut files = files(&yaml(&["name: p, module: m.wasm"]))?;
    files.insert("m.wasm".into(), module);
    load_files(&files).await
}

#[tokio::test]
async fn a_bad_module_is_refused_with_its_cause() -> Result<()> {
    let good = component("foreign")?;
    for (module, expected) in [
        (good[..good.len() / 2].to_vec(), "m.wasm: it is not a valid component"),
        (Vec::new(), "not WebAssembly"),
        (b"\0asm\x01\0\0\0".to_vec(), "core module"),
        (b"\x1f\x8b\x08".to_vec(), "gzip is damaged"),
        (renamed(good.clone(), "sutler:policy", "butler:policy"), "another interface"),
        (renamed(good.clone(), "@0.1.0", "@0.2.0"), "another interface"),
        (renamed(good.clone(), "set-name", "set-fame"), "a newer Sutler"),
        (renamed(good.clone(), "allow", "admit"), "a hook was built for another interface"),
    ] {
        let error = load_module(module).await.err().expect(expected);
        assert_has(&error, "policy.yaml line 2: plugin p: module: ");
        assert_has(&error, expected);
    }
    // A compatible version is not a reason to refuse.
    let policy = load_module(renamed(good, "@0.1.0", "@0.1.7")).await?;
    assert_eq!(decide(&policy, request("")).0?.name.as_str(), "foreign-data");
    Ok(())
}

#[tokio::test]
async fn a_bad_entry_is_refused_with_its_line_and_key() -> Result<()> {
    let head = "plugins:\n  - name: p\n";
    for (rest, expected) in [
        ("module: naming\n    settings:\n      maxLength: long", "line 5: plugin p: settings.maxLength: invalid type"),
        ("module: naming\n    settings:\n      templat: x", "line 5: plugin p: settings.templat: unknown field"),
        (
            "module: naming\n    settings:\n      scope: a\n      stable: true",
            "line 6: plugin p: settings.stable: needs",
        ),
        (
            "module: rogue\n    settings: {onLoad: loop}",
            "line 3: plugin p: module: rogue failed at load: it passed its time",
        ),
        ("module: rogue\n    limits: {memory: 64Ki}", "memory limit of 64Ki"),
        ("module: absent", "line 3: plugin p: module: there is no absent beside policy.yaml"),
        ("module: /", "not a regular file"),
        (
            &format!("module: naming\n    digest: sha256:{:064}", 0),
            "line 4: plugin p: digest: naming has another digest",
        ),
    ] {
        assert_has(load_files(&files(&format!("{head}    {rest}\n"))?).await.err().expect(expected), expected);
    }
    Ok(())
}

#[tokio::test]
async fn the_digest_follows_behaviour_and_not_form() -> Result<()> {
    let module = component("naming")?;
    let digest = load(&["name: p, module: naming, settings: {maxLength: 30, template: x}"]).await?.digest().to_owned();

    let folder = tempfile::tempdir()?;
    let mut gzip = GzEncoder::new(std::fs::File::create(folder.path().join("other.wasm.gz"))?, Compression::fast());
    gzip.write_all(&module)?;
    gzip.finish()?;
    for name in ["other.wasm".into(), folder.path().join("other.wasm.gz").display().to_string()] {
        let text = format!(
            "\u{feff}# Names.\r\nplugins:\r\n- name: p\r\n  module: {name}\r\n  digest: sha256:{:x}\r\n  \
             settings: {{template: x, maxLength: 30}}\r\n---\r\n",
            Sha256::digest(&module)
        );
        std::fs::write(folder.path().join(policy::POLICY_FILE), text)?;
        assert_eq!(load_files(&policy::read_dir(folder.path())?).await?.digest(), digest);
    }

    let mut digests = std::collections::HashSet::new();
    for rest in ["", "mode: shadow", "classes: [a]", "grants: [secrets]", "limits: {log: 1}", "settings: {template: y}"]
    {
        assert!(digests.insert(load(&[&format!("name: p, module: naming, {rest}")]).await?.digest().to_owned()));
    }
    assert!(!digests.contains(load(&["name: p, module: rogue"]).await?.digest()));
    Ok(())
}

/// A program that runs `script` in place of the compiler.
fn compiler(folder: &Path, script: &str) -> Result<std::path::PathBuf> {
    let (draft, path) = (folder.join("draft"), folder.join("compiler"));
    std::fs::write(&draft, format!("#!/bin/sh\n{script}\n"))?;
    std::fs::set_permissions(&draft, PermissionsExt::from_mode(0o755))?;
    // Written by another process: a fork on some other test's thread could hold our descriptor and make it "busy".
    anyhow::ensure!(std::process::Command::new("cp").args([&draft, &path]).status()?.success());
    Ok(path)
}

#[tokio::test]
async fn a_compiler_short_of_memory_fails_alone() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let starved = compiler(folder.path(), &format!("ulimit -d 16384; exec '{}' \"$@\"", binary()))?;
    let mut files = files(&yaml(&["name: p, module: large"]))?;
    files.insert("large".into(), vec![0; 20 << 20]);
    assert_has(policy::load_with(&starved, &files, None, 1).await.err().unwrap(), "needs more memory");
    Ok(())
}

#[tokio::test]
async fn abandoning_a_load_ends_its_compiler() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let pid_file = folder.path().join("pid");
    let slow = compiler(folder.path(), &format!("echo $$ > '{}'; exec sleep 600", pid_file.display()))?;
    let files = files(&yaml(&["name: p, module: naming"]))?;
    let started = sutler_kit::eventually("the compiler runs", async || {
        Ok(std::fs::read_to_string(&pid_file).ok().and_then(|text| text.trim().parse().ok()))
    });
    let pid = tokio::select! {
        _ = policy::load_with(&slow, &files, None, 1) => panic!("the load ended"),
        pid = started => rustix::process::Pid::from_raw(pid?).unwrap(),
    };
    sutler_kit::until("the compiler is gone", async || Ok(rustix::process::test_kill_process(pid).is_err())).await
}
