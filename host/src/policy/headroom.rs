//! How much more memory this container may use before the kernel kills it.

use std::{fs, path::Path};

/// Where a cgroup version keeps its figures.
struct Layout {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count page cache, which the kernel drops before it kills.
    cache: [&'static str; 2],
}

const V2: Layout =
    Layout { mount: "", limit: "memory.max", usage: "memory.current", cache: ["inactive_file", "active_file"] };
const V1: Layout = Layout {
    mount: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};

/// `None` where no limit can be seen.
pub fn bytes() -> Option<u64> {
    tightest(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn tightest(root: &Path, membership: &str) -> Option<u64> {
    let in_hierarchy = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let layout = match controllers {
            "" => V2,
            _ if controllers.split(',').any(|controller| controller == "memory") => V1,
            _ => return None,
        };
        // A container may have its own group mounted as the root, which is the last of these.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| spare(&root.join(layout.mount).join(group), &layout)).min()
    };
    membership.lines().filter_map(in_hierarchy).min()
}

fn spare(group: &Path, layout: &Layout) -> Option<u64> {
    let read = |file| fs::read_to_string(group.join(file)).ok();
    let number = |file| read(file)?.trim().parse::<u64>().ok();
    let stat = read("memory.stat").unwrap_or_default();
    let cache = stat.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| layout.cache.contains(name));
    let cache: u64 = cache.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
    Some(number(layout.limit)?.saturating_sub(number(layout.usage)?.saturating_sub(cache)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_visible_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "700\n"),
            ("pod/memory.stat", "anon 500\ninactive_file 150\nactive_file 50\n"),
            ("pod/free/memory.max", "max\n"),
            ("pod/free/memory.current", "10\n"),
            ("pod/small/memory.max", "100\n"),
            ("pod/small/memory.current", "40\n"),
            ("memory/memory.limit_in_bytes", "256\n"),
            ("memory/memory.usage_in_bytes", "56\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        for (membership, expected) in [
            ("0::/pod/free\n", Some(500)),
            ("0::/pod/small\n", Some(60)),
            ("4:memory:/not/mounted\n1:cpu:/\n0::/\n", Some(200)),
            ("0::/\n", None),
        ] {
            assert_eq!(tightest(root.path(), membership), expected, "{membership}");
        }
    }
}
