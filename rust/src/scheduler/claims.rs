//! Who may use a caller's buffer: any number of requests that read it, or one that writes it.

use std::sync::Arc;

use super::Promise;
use crate::error::{Error, Result};
use crate::process::threads;
use crate::sync::Mutex;
use crate::tensor::Buffer;

pub struct Guarded {
    pub buffer: Buffer,
    users: Mutex<Users>,
}

#[derive(Default)]
struct Users {
    count: usize,
    is_written: bool,
    /// Settled when the last has left.
    idle: Option<Arc<Promise<()>>>,
}

/// A request's use of a buffer, until no driver can touch that any more.
pub struct Claim(Option<Arc<Guarded>>);

impl Guarded {
    pub fn new(buffer: Buffer) -> Arc<Self> {
        Arc::new(Self { buffer, users: Mutex::default() })
    }

    pub fn claim(self: &Arc<Self>, writes: bool) -> Result<Claim> {
        let region = &self.buffer.region;
        if region.is_inherited() {
            return Err(Error::Closed("the buffer was inherited through fork; use Buffer.from_fd"));
        } else if writes && !region.is_writable {
            return Err(Error::Input("the buffer is read-only".into()));
        }
        region.check_size()?;
        let mut users = self.users.lock();
        if users.count > 0 && (writes || users.is_written) {
            let what = if users.is_written { "writes" } else { "reads" };
            return Err(Error::Input(format!(
                "the buffer is busy, as a request {what} it; use another, or await buffer.wait()"
            )));
        }
        (users.count, users.is_written) = (users.count + 1, writes);
        Ok(Claim(Some(self.clone())))
    }

    pub fn is_busy(&self) -> bool {
        self.users.lock().count > 0
    }

    pub fn idle(&self) -> Arc<Promise<()>> {
        let mut users = self.users.lock();
        if users.count > 0 {
            return users.idle.get_or_insert_default().clone();
        }
        let idle = Arc::<Promise<()>>::default();
        idle.settle(Ok(()));
        idle
    }
}

impl Claim {
    pub fn buffer(&self) -> &Buffer {
        &self.0.as_ref().expect("taken only on drop").buffer
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Some(guarded) = self.0.take() else { return };
        let mut users = guarded.users.lock();
        users.count -= 1;
        let idle = if users.count == 0 { users.idle.take() } else { None };
        drop(users);
        // Freeing a closed buffer calls the driver, which must not hold up the timer or a loop.
        if let Some(closed) = Arc::into_inner(guarded) {
            threads::discard(closed);
        }
        idle.map(|idle| idle.settle(Ok(())));
    }
}
