//! A cache folder, which knows nothing of the model that it is asked about.

use std::fs;
use std::path::Path;

use prost::Message;
use serde_json::{Value, json};

use crate::model::Graph;
use crate::{Api, INVALID_PARAMETER, OPERATION_FORBIDDEN, Outcome, ensure, valid};

pub struct Cache<'a> {
    pub folder: &'a Path,
    /// The start of each file's name.
    pub prefix: &'a str,
    pub version: u32,
    pub device: usize,
}

/// As weak as the real one: words that swap places pass.
fn checksum(bytes: &[u8]) -> u64 {
    bytes
        .chunks(2)
        .map(|pair| u64::from(pair[0]) + (pair.get(1).map_or(0, |&high| u64::from(high)) << 8))
        .sum::<u64>()
        % 0xffff
}

impl Cache<'_> {
    fn file(&self, name: &str) -> std::path::PathBuf {
        self.folder.join(format!("{}{name}.nncache", self.prefix))
    }

    /// `None` for a miss, which damage is too.
    pub fn restore(&self) -> Outcome<Option<Graph>> {
        let Some(info) =
            fs::read(self.file("cache_info")).ok().filter(|_| self.version != u32::MAX)
        else {
            return Ok(None);
        };
        let info: Value = serde_json::from_slice(&info).unwrap_or_default();
        let fields = ["deviceId", "version", "modelCheckSum"].map(|name| &info["data"][name]);
        Api::contract(
            fields.iter().all(|it| it.is_null() || it.is_number()),
            "a cache's index has fields of the right types",
        )?;
        let [device, version, sum] = fields.map(Value::as_u64);
        let version = version.filter(|_| device == Some(self.device as u64));
        ensure(version.is_none_or(|stored| stored <= self.version.into()), OPERATION_FORBIDDEN)?;
        let blob = fs::read(self.file("0"))
            .ok()
            .filter(|blob| version == Some(self.version.into()) && sum == Some(checksum(blob)));
        let graph = blob.and_then(|blob| Graph::decode(bytes::Bytes::from(blob)).ok());
        if graph.is_none() {
            fs::remove_file(self.file("cache_info")).ok();
        }
        Ok(graph)
    }

    pub fn save(&self, graph: &Graph) -> Outcome {
        valid(self.version != u32::MAX)?;
        let blob = graph.encode_to_vec();
        let info = json!({"data": {"deviceId": self.device, "version": self.version, "modelCheckSum": checksum(&blob)}});
        fs::write(self.file("0"), blob)
            .and_then(|()| fs::write(self.file("cache_info"), info.to_string()))
            .or(Err(INVALID_PARAMETER))
    }
}
