//! The files that make up a policy, from a ConfigMap or a folder, each read within a limit.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::{Entry, config};

/// A ConfigMap's keys, or a folder's files.
pub type Files = BTreeMap<String, Vec<u8>>;

pub const POLICY_FILE: &str = "policy.yaml";
const MAX_POLICY_BYTES: u64 = 256 << 10;
/// Compressed or not. A Python component is about 18 MiB.
pub(super) const MAX_MODULE_BYTES: u64 = 64 << 20;

/// Reads `policy.yaml` and the modules that it names. What is wrong with them is left for `load` to say.
pub fn read_dir(dir: &Path) -> Result<Files> {
    // The kubelet updates a mounted ConfigMap by swapping this link. Following it once gives one version.
    let dir = dir.join("..data").canonicalize().unwrap_or_else(|_| dir.into());
    let mut files = Files::from([(POLICY_FILE.into(), read(&dir.join(POLICY_FILE), MAX_POLICY_BYTES)?)]);
    for entry in entries(&files).iter().filter(|entry| entry.path().is_none()) {
        if let Some(key) = keys(entry).into_iter().find(|key| dir.join(key).exists())
            && !files.contains_key(&key)
        {
            let bytes = read(&dir.join(&key), MAX_MODULE_BYTES)?;
            files.insert(key, bytes);
        }
    }
    Ok(files)
}

/// The modules that `files` names by absolute path, whether or not they load.
pub fn paths(files: &Files) -> Vec<PathBuf> {
    entries(files).iter().filter_map(Entry::path).map(PathBuf::from).collect()
}

fn entries(files: &Files) -> Vec<Entry> {
    text(files).and_then(|text| config::parse(&text)).unwrap_or_default()
}

/// The text of `policy.yaml`, which YAML allows to be UTF-8 or UTF-16.
pub fn text(files: &Files) -> Result<String> {
    let bytes = files.get(POLICY_FILE).with_context(|| format!("there is no {POLICY_FILE}"))?;
    ensure!(bytes.len() as u64 <= MAX_POLICY_BYTES, "{POLICY_FILE} is larger than {} KiB", MAX_POLICY_BYTES >> 10);
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok().filter(|_| rest.is_empty())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    text.with_context(|| format!("{POLICY_FILE} is not UTF-8 text"))
}

/// A module may be stored compressed without a change to `policy.yaml`.
fn keys(entry: &Entry) -> [String; 2] {
    [entry.module.clone(), format!("{}.gz", entry.module)]
}

/// An entry's module, as it is stored.
pub(super) fn module<'a>(files: &'a Files, entry: &Entry) -> Result<Cow<'a, [u8]>> {
    // No ConfigMap key or file name holds a slash. The commands add such keys to stand in for the sidecar's files.
    if let Some(path) = entry.path().filter(|_| !files.contains_key(&entry.module)) {
        return Ok(read(path, MAX_MODULE_BYTES)?.into());
    }
    let stored = keys(entry).iter().find_map(|key| files.get(key));
    Ok(stored.with_context(|| format!("there is no {} beside {POLICY_FILE}", entry.module))?.into())
}

/// The digest of a module before compression. It is streamed, so a small gzip cannot swell the sidecar.
pub(super) fn digest(stored: &[u8]) -> Result<String> {
    let mut hash = Sha256::new();
    unpack(stored, &mut hash)?;
    Ok(format!("sha256:{:x}", hash.finalize()))
}

pub(super) fn unpack(stored: &[u8], into: &mut impl Write) -> Result<()> {
    let reader: Box<dyn Read> = match stored {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        _ => Box::new(stored),
    };
    let bytes = io::copy(&mut reader.take(MAX_MODULE_BYTES + 1), into).context("the gzip is damaged or cut short")?;
    ensure!(bytes <= MAX_MODULE_BYTES, "it unpacks to more than {} MiB", MAX_MODULE_BYTES >> 20);
    Ok(())
}

fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        // Opening a pipe would wait for ever.
        let metadata = path.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        if metadata.len() > limit {
            bail!("it is larger than {}", crate::objects::quantity::Bytes(limit as i64));
        }
        let mut bytes = Vec::with_capacity(metadata.len() as usize);
        File::open(path)?.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().with_context(|| format!("reading {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use flate2::{Compression, write::GzEncoder};

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn a_mounted_config_map_gives_only_what_the_policy_names() {
        let dir = tempfile::tempdir().unwrap();
        let version = dir.path().join("..2030_01_01");
        fs::create_dir(&version).unwrap();
        symlink(&version, dir.path().join("..data")).unwrap();
        let policy = "plugins: [{name: a, module: a.wasm}, {name: b, module: gone.wasm}, {name: c, module: /c.wasm}]";
        for (name, content) in [(POLICY_FILE, policy), ("a.wasm.gz", "a"), ("notes.txt", "")] {
            fs::write(version.join(name), content).unwrap();
        }
        let files = read_dir(dir.path()).unwrap();
        assert_eq!(files.keys().collect::<Vec<_>>(), ["a.wasm.gz", POLICY_FILE]);
        assert_eq!(paths(&files), [Path::new("/c.wasm")]);
    }

    #[test]
    fn text_is_read_however_it_was_saved() {
        let read = |bytes: Vec<u8>| text(&Files::from([(POLICY_FILE.into(), bytes)]));
        let units = || "\u{feff}é: 1".encode_utf16();
        assert_eq!(read("\u{feff}é: 1".into()).unwrap(), "é: 1");
        assert_eq!(read(units().flat_map(u16::to_le_bytes).collect()).unwrap(), "é: 1");
        assert_eq!(read(units().flat_map(u16::to_be_bytes).collect()).unwrap(), "é: 1");
        assert!(read(vec![0xe9]).unwrap_err().to_string().contains("not UTF-8"));
        assert!(read(vec![b'#'; 300_000]).unwrap_err().to_string().contains("larger than 256 KiB"));
    }

    #[test]
    fn compression_is_bounded_and_leaves_the_digest_alone() {
        let packed = gzip(b"module");
        assert_eq!(digest(&packed).unwrap(), digest(b"module").unwrap());
        assert!(digest(&packed[..packed.len() - 4]).unwrap_err().to_string().contains("cut short"));
        let error = unpack(&gzip(&[0; 1 << 20]).repeat(1000), &mut io::sink()).unwrap_err();
        assert!(error.to_string().contains("more than 64 MiB"));
    }
}
