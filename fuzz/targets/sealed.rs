//! Any file is told apart and opened, with no library to run it. One that has the mark of an
//! export gets a right checksum, so that its content is reached.

#![no_main]

use npuasync::formats::{qnn, sealed};
use npuasync::plan::{Libraries, Options, Plan, Source};
use xxhash_rust::xxh3::xxh3_128;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut bytes = data.to_vec();
    let is_sealed = [sealed::EXPORT, sealed::NNAPI].iter().any(|mark| data.starts_with(*mark));
    if let Some((header, rest)) = bytes.split_at_mut_checked(28).filter(|_| is_sealed) {
        header[12..].copy_from_slice(&xxh3_128(rest).to_le_bytes());
    }
    qnn::find_build_id(&bytes);
    let options = Options { device: "auto".into(), ..Options::default() };
    Plan::open(Source::Bytes(bytes.into()), options, Libraries::default()).ok();
});
