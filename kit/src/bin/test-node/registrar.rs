//! Announces a driver to the kubelet, as node-driver-registrar does.
//!
//! The kubelet sends the socket's path as `:authority`, for which the `h2` crate resets the stream. So this speaks just
//! enough HTTP/2 by itself, and reads no headers: both calls get the plugin's description, which the second ignores.

use std::path::Path;

use anyhow::Result;
use prost::Message;
use sutler_kit::Driver;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

const SOCKET: &str = "/var/lib/kubelet/plugins_registry/driver.sock";

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

/// In HPACK, `:status: 200` and `content-type: application/grpc`.
const RESPONSE: &[u8] = b"\x88\x0f\x10\x10application/grpc";
const TRAILERS: &[u8] = b"\x00\x0bgrpc-status\x010";

#[derive(Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    endpoint: String,
    #[prost(string, tag = "4")]
    supported_version: String,
}

/// Keeps the driver registered until the result is dropped.
pub fn register(driver: &Driver) -> Result<JoinSet<Result<()>>> {
    let info = PluginInfo {
        kind: "CSIPlugin".to_owned(),
        name: driver.name().to_owned(),
        endpoint: driver.socket().display().to_string(),
        supported_version: "1.0.0".to_owned(),
    };
    let message = [&[0][..], &u32::try_from(info.encoded_len())?.to_be_bytes(), &info.encode_to_vec()].concat();
    if Path::new(SOCKET).exists() {
        std::fs::remove_file(SOCKET)?;
    }
    let listener = UnixListener::bind(SOCKET)?;
    let mut server = JoinSet::new();
    server.spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            connections.spawn(answer(listener.accept().await?.0, message.clone()));
        }
    });
    Ok(server)
}

/// Answers every request on one connection with `message`, until the kubelet hangs up.
async fn answer(mut kubelet: UnixStream, message: Vec<u8>) -> Result<()> {
    kubelet.read_exact(&mut [0; "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".len()]).await?;
    kubelet.write_all(&frame(SETTINGS, 0, 0, &[])).await?;
    loop {
        let (length_and_kind, flags, stream) =
            (kubelet.read_u32().await?, kubelet.read_u8().await?, kubelet.read_u32().await?);
        kubelet.read_exact(&mut vec![0; length_and_kind as usize >> 8]).await?;
        let reply = match (length_and_kind as u8, flags) {
            (SETTINGS, 0) => vec![frame(SETTINGS, ACK, 0, &[])],
            (DATA, END_STREAM) => vec![
                frame(HEADERS, END_HEADERS, stream, RESPONSE),
                frame(DATA, 0, stream, &message),
                frame(HEADERS, END_HEADERS | END_STREAM, stream, TRAILERS),
            ],
            _ => continue,
        };
        kubelet.write_all(&reply.concat()).await?;
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
