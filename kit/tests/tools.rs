//! Where the kit looks for a tool, and what it says when there is none.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};

/// Runs an `etcd`, which is really a shell, on a machine that has nothing but the folder `home`.
fn etcd(home: &Path) -> Output {
    let mut kit = Command::new(env!("CARGO_BIN_EXE_sutler-kit"));
    kit.env_clear().env("HOME", home).env("PATH", home.join("path")).env("KUBEBUILDER_ASSETS", home.join("assets"));
    kit.args(["tool", "etcd", "-c", "echo found"]).output().unwrap()
}

#[test]
fn a_tool_is_found_in_the_assets_on_path_or_in_the_cache() {
    for folder in ["assets", "path", ".cache/sutler/kubernetes/bin"] {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(home.path().join(folder)).unwrap();
        symlink("/bin/sh", home.path().join(folder).join("etcd")).unwrap();
        assert_eq!(etcd(home.path()).stdout, b"found\n", "{folder}");
    }
}

#[test]
fn with_no_source_of_tools_one_message_says_what_to_install() {
    let output = etcd(tempfile::tempdir().unwrap().path());
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert_eq!(message.lines().count(), 1, "{message}");
    for word in ["etcd", "kube-apiserver", "KUBEBUILDER_ASSETS", "micromamba"] {
        assert!(message.contains(word), "{message}");
    }
}
