//! The tutorial's commands as written, with a copy of the binary that is outside the checkout.

use std::env;

use super::*;

#[tokio::test]
async fn the_tutorial_leads_to_a_plugin_that_names_a_real_volume() -> Result<()> {
    // The cluster of `make demo-up`.
    let rig = Setup::named("shop").own_plane(PlaneOptions::default()).grants(&["policy"]).start().await?;
    rig.set_naming_policy("prod-{claim}").await?;
    let home = tempfile::tempdir()?;
    let bin = home.path().join("bin");
    fs::create_dir(&bin)?;
    // By a child, since a file that this process holds open for writing cannot be run while another test forks.
    Ran::of(tokio::process::Command::new("cp").arg(binary()).arg(bin.join("sutler"))).await?.exits(0);
    std::os::unix::fs::symlink(sutler_kit::tools::find("kubectl")?, bin.join("kubectl"))?;
    let _sutler = rig.sidecar(bin.join("sutler")).arg("--leader-election").policy().start().await?;

    let path = env::join_paths([bin].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    let mut shell = tokio::process::Command::new("bash");
    shell.args(["-euxo", "pipefail", "-c", &blocks("tutorial.md", "sh")?.concat()]).current_dir(&home);
    shell.env("PATH", path).env("KUBECONFIG", rig.plane.kubeconfig()).env("KUBECACHEDIR", home.path().join("cache"));
    // Only so that a second run need not compile the dependencies again.
    shell.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("tutorial"));
    Ran::of(&mut shell).await?.exits(0).says(&[
        "a_volume_is_named_after_its_team ... ok",
        "name: web-data-",
        "3 passed, 0 failed",
        r#"verdict: "allow" -> "deny""#,
        "name: web-carts-",
    ]);

    let mut names = rig.driver.volume_names();
    names.sort();
    assert!(matches!(&names[..], [old, new] if old.starts_with("prod-carts-") && new.starts_with("web-orders-")));
    let source = fs::read_to_string(home.path().join("team-names/src/lib.rs"))?;
    assert!(source.contains(&blocks("tutorial.md", "rust")?[0]), "the tutorial shows other code than `new` writes");
    Ok(())
}
