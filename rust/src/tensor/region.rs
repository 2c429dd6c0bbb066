//! Memory that devices can be told of once, and then use in place.

use std::collections::{BTreeMap, HashMap};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, RwLock, Weak, mpsc};
use std::time::Duration;

use super::{DType, Memory, Shape, Tensor, TensorRef, byte_len};
use crate::error::Result;
use crate::process::{PerProcess, generation, threads};
use crate::sync::{Mutex, unpoisoned};

/// How long dropping a region waits for drivers. It may be an event loop that drops it.
const PATIENCE: Duration = Duration::from_millis(20);

/// By their addresses, so that a tensor is known to lie in one wherever it has been passed.
static REGIONS: PerProcess<RwLock<BTreeMap<usize, Weak<Region>>>> = PerProcess::new();

/// Behind its end lies the slack that `Memory` has.
pub struct Region {
    pub start: NonNull<u8>,
    pub len: usize,
    pub is_writable: bool,
    pub file: Option<Backing>,
    /// In the order in which they registered it.
    registries: Mutex<Vec<Weak<dyn Forget>>>,
    owner: ManuallyDrop<Box<dyn Send + Sync>>,
    generation: usize,
}

// SAFETY: the owner keeps the bytes alive on any thread, and claims keep writers apart.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// The file that a region is mapped from.
#[derive(Clone, Copy)]
pub struct Backing {
    pub fd: i32,
    /// Of the region in the file.
    pub offset: usize,
    pub size: usize,
    /// The backend whose allocator made it, if any.
    pub maker: Option<&'static str>,
    /// Whether the bytes behind the region are ours too, rather than a caller's other data.
    pub is_ours: bool,
    /// Whether someone else could make the file shorter.
    pub can_shrink: bool,
}

/// A tensor's place in a region.
#[derive(Clone)]
pub struct Buffer {
    pub region: Arc<Region>,
    pub dtype: DType,
    pub shape: Shape,
}

trait Forget: Send + Sync {
    fn forget(&self, address: usize);
}

/// What a driver has made of each region that it was given. Dropping a `T` deregisters, which
/// happens before the region is freed and when the registry is dropped, whichever comes first.
pub struct Registry<T>(Arc<Mutex<HashMap<usize, Option<T>>>>);

impl Region {
    /// # Safety
    /// `owner` must keep alive the file, and `len` bytes at `start` with slack behind them.
    pub unsafe fn adopt(
        (start, len): (NonNull<u8>, usize),
        is_writable: bool,
        file: Option<Backing>,
        owner: Box<dyn Send + Sync>,
    ) -> Arc<Self> {
        let (registries, owner) = (Mutex::default(), ManuallyDrop::new(owner));
        let generation = generation();
        let region =
            Arc::new(Self { start, len, is_writable, file, registries, owner, generation });
        unpoisoned(REGIONS.get().write()).insert(region.address(), Arc::downgrade(&region));
        region
    }

    /// Zeros, without a file.
    pub fn private(len: usize) -> Result<Arc<Self>> {
        let mut memory = Memory::allocate(len)?;
        let start = NonNull::from(memory.fill(0)).cast();
        // SAFETY: the memory has slack.
        Ok(unsafe { Self::adopt((start, len), true, None, Box::new(memory)) })
    }

    /// The one that begins with these bytes.
    pub fn holding(bytes: &[u8]) -> Option<Arc<Self>> {
        let found = unpoisoned(REGIONS.get().read()).get(&bytes.as_ptr().addr())?.upgrade();
        found.filter(|region| !bytes.is_empty() && bytes.len() <= region.len)
    }

    pub fn address(&self) -> usize {
        self.start.addr().get()
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // A vendor's library may hang in a forked child, and its handles are the parent's.
        if self.is_inherited() {
            return;
        }
        let address = self.address();
        unpoisoned(REGIONS.get().write()).remove(&address);
        let registries: Vec<_> =
            self.registries.get_mut().iter().rev().filter_map(Weak::upgrade).collect();
        // SAFETY: it is not used again.
        let owner = unsafe { ManuallyDrop::take(&mut self.owner) };
        if registries.is_empty() && self.file.is_none_or(|file| file.maker.is_none()) {
            return;
        }
        let (freeing, freed) = mpsc::channel::<()>();
        let release = Release { registries, address, _owner: owner, _freeing: freeing };
        threads::discard(release);
        freed.recv_timeout(PATIENCE).ok();
    }
}

/// What dropping a region asks of drivers, in order.
struct Release {
    registries: Vec<Arc<dyn Forget>>,
    address: usize,
    _owner: Box<dyn Send + Sync>,
    _freeing: mpsc::Sender<()>,
}

impl Drop for Release {
    fn drop(&mut self) {
        self.registries.iter().for_each(|registry| registry.forget(self.address));
    }
}

impl Buffer {
    pub fn byte_len(&self) -> usize {
        byte_len(self.dtype, &self.shape).expect("it was checked when it was made")
    }

    pub fn view(&self) -> TensorRef<'_> {
        // SAFETY: the region has these bytes.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.region.start.as_ptr(), self.byte_len()) };
        TensorRef { dtype: self.dtype, shape: &self.shape, bytes }
    }

    /// What the buffer holds, in its own or another shape.
    pub fn tensor(&self, shape: &[usize]) -> Result<Tensor> {
        Tensor::new(self.dtype, shape, Memory::within(self.region.clone()))
    }
}

impl<T: Send> Forget for Mutex<HashMap<usize, Option<T>>> {
    fn forget(&self, address: usize) {
        let mut entries = self.lock();
        drop(entries.remove(&address));
    }
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Send + 'static> Registry<T> {
    /// Has `read` see the region's entry, which `register` makes the first time. A region that
    /// the driver refuses is not offered again.
    pub fn with<R>(
        &self,
        region: &Region,
        register: impl FnOnce() -> Option<T>,
        read: impl FnOnce(&T) -> R,
    ) -> Option<R> {
        let mut entries = self.0.lock();
        let entry = entries.entry(region.address()).or_insert_with(|| {
            let mut registries = region.registries.lock();
            registries.retain(|registry| registry.strong_count() > 0);
            registries.push(Arc::downgrade(&self.0) as _);
            drop(registries);
            register()
        });
        entry.as_ref().map(read)
    }

    /// For a region that the driver took, and then could not use.
    pub fn refuse(&self, region: &Region) {
        self.0.lock().get_mut(&region.address()).map(Option::take);
    }
}

impl<T> Registry<T> {
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

/// At once, though a region that is being dropped may hold the entries a moment longer.
impl<T> Drop for Registry<T> {
    fn drop(&mut self) {
        self.clear();
    }
}
