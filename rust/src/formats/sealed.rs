//! The envelope of the files that npuasync writes: exports, the NNAPI models in them, and cache
//! entries.
//!
//! Eight bytes of mark, the format version as 32 bits, the XXH3-128 of the rest, and then one
//! protobuf message. Numbers are little-endian.

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::xxh3_128;

use crate::error::{Error, Result};

pub const EXPORT: &[u8; 8] = b"NPUASYNC";
pub const CACHE_ENTRY: &[u8; 8] = b"NPUCACHE";
pub const NNAPI: &[u8; 8] = b"NPUNNAPI";
const VERSION: u32 = 1;
const HEADER_LEN: usize = 8 + 4 + 16;

pub fn seal(mark: &[u8; 8], message: &impl Message) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(HEADER_LEN + message.encoded_len());
    bytes.extend([&mark[..], &VERSION.to_le_bytes(), &[0; 16]].concat());
    message.encode(&mut bytes).expect("a vector grows");
    let checksum = xxh3_128(&bytes[HEADER_LEN..]);
    bytes[12..HEADER_LEN].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

pub fn unseal<M: Message + Default>(mark: &[u8; 8], bytes: &Bytes) -> Result<M> {
    let damaged =
        |why: &str| Error::Model(format!("the exported model is truncated or damaged ({why})"));
    let header = bytes.get(..HEADER_LEN).filter(|header| header.starts_with(mark));
    let header = header.ok_or_else(|| damaged("its header is incomplete"))?;
    let version = u32::from_le_bytes(header[8..12].try_into().expect("four bytes"));
    if version != VERSION {
        return Err(Error::Unsupported(format!(
            "the exported model has format version {version}, and this npuasync reads version \
             {VERSION}; upgrade npuasync, or export the model again"
        )));
    }
    if header[12..] != xxh3_128(&bytes[HEADER_LEN..]).to_le_bytes() {
        return Err(damaged("its checksum does not match"));
    }
    M::decode(bytes.slice(HEADER_LEN..)).map_err(|error| damaged(&error.to_string()))
}
