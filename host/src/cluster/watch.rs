//! One watch: the changes to a collection, one JSON object a line.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use kube::core::Status;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    io::StreamReader,
};

use super::api::{Resource, Result};
use crate::objects::{Object, Version};

/// How long after the server should have ended a watch its connection is taken for dead.
const OVERTIME: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Event<T> {
    pub r#type: EventType,
    /// A bookmark's has nothing but a resource version.
    pub object: T,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

pub struct Watch<'a> {
    resource: &'a Resource,
    lines: BoxStream<'static, std::result::Result<String, LinesCodecError>>,
    deadline: Instant,
}

impl<'a> Watch<'a> {
    /// Asks for the changes after `version`. The server ends the watch after `seconds`, which is how a dead
    /// connection is told from a quiet one.
    pub async fn open(resource: &'a Resource, version: Version, seconds: u32) -> Result<Self> {
        let body = resource.watch(version, seconds).await?;
        let bytes = StreamReader::new(body.map_err(std::io::Error::other).into_data_stream());
        let deadline = Instant::now() + Duration::from_secs(seconds.into()) + OVERTIME;
        Ok(Self { resource, lines: FramedRead::new(bytes, LinesCodec::new()).boxed(), deadline })
    }

    /// The next event that is no error, or `None` at the end.
    pub async fn next<T: Object>(&mut self) -> Result<Option<Event<T>>> {
        let resource = self.resource;
        let broken = |error: &(dyn std::error::Error + 'static)| resource.failure("watch", None, error);
        while let Some(line) = timeout_at(self.deadline, self.lines.next()).await.map_err(|error| broken(&error))? {
            let line = line.map_err(|error| broken(&error))?;
            match serde_json::from_str::<Event<T>>(&line) {
                Ok(event) if event.r#type != EventType::Error => return Ok(Some(event)),
                outcome => {
                    let event: Event<&RawValue> = serde_json::from_str(&line).map_err(|error| broken(&error))?;
                    if event.r#type == EventType::Error {
                        let status: Status = serde_json::from_str(event.object.get()).map_err(|e| broken(&e))?;
                        return Err(resource.failure("watch", Some(status.code), &status));
                    }
                    outcome.err().inspect(|error| resource.pass_over(event.object, error));
                }
            }
        }
        Ok(None)
    }
}
