//! Page-locked host memory, which a GPU uses while the host goes on with other work.

use std::slice;

use cudarc::driver::sys;

use super::{Address, Context, Error, Event, Handle, Result, Stream, create};

/// Bytes that never change, and so can be uploaded at any time.
#[derive(Debug)]
pub struct Pinned {
    start: Handle<u8>,
    len: usize,
}

/// A buffer that the host and a GPU take turns at. The host waits for whatever was queued on it.
#[derive(Debug)]
pub struct Exchange {
    memory: Pinned,
    /// Follows the last work that uses it.
    returned: Event,
    /// Work was queued and the event was not, so nothing can tell when the GPU has finished.
    lost: Option<Error>,
}

impl Context {
    /// Copies `contents` into new host memory that every GPU can reach.
    pub fn pin(self, contents: &[u8]) -> Result<Pinned> {
        let (flags, len) =
            (sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP, contents.len());
        // SAFETY: it writes one pointer, to the place that `create` lends.
        let start =
            create(|start| unsafe { call!(cuMemHostAlloc(start, len, flags)) })?.0.cast::<u8>();
        // SAFETY: the allocation is new, and as long as `contents`.
        unsafe { start.copy_from_nonoverlapping(contents.as_ptr(), len) };
        Ok(Pinned { start: Handle(start), len })
    }

    /// Like [`pin`](Self::pin), for contents that will change.
    pub fn exchange(self, contents: &[u8]) -> Result<Exchange> {
        Ok(Exchange { memory: self.pin(contents)?, returned: self.waking_event()?, lost: None })
    }
}

impl Pinned {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: it was initialised when it was pinned, and is never freed. Only an `Exchange` writes
        // its own, and that waits for the GPU before it calls this.
        unsafe { slice::from_raw_parts(self.start.0, self.len) }
    }
}

impl Exchange {
    /// `enqueue` gets the address, for work on `stream` that uses up to `bytes`. It must not keep it.
    pub fn lend(
        &mut self,
        stream: &Stream,
        bytes: usize,
        enqueue: impl FnOnce(Address) -> Result<()>,
    ) -> Result<()> {
        assert!(bytes <= self.memory.len);
        // Its last use may have been on another stream.
        stream.follow(&self.returned)?;
        // With unified addressing, a GPU uses the host's own address.
        let enqueued = enqueue(self.memory.start.0.expose_provenance() as Address);
        enqueued
            .and(stream.record(&self.returned).inspect_err(|error| self.lost = Some(error.clone())))
    }

    /// Waits for the GPU to finish with it.
    pub fn read(&self) -> Result<&[u8]> {
        self.lost.clone().map_or_else(|| self.returned.wait(), Err)?;
        Ok(self.memory.bytes())
    }

    /// Waits for the GPU to finish with it, and overwrites the start.
    pub fn write(&mut self, contents: &[u8]) -> Result<()> {
        assert!(contents.len() <= self.read()?.len());
        // SAFETY: it fits, the GPU has finished, and `&mut` excludes any slice from `read`.
        unsafe { self.memory.start.0.copy_from_nonoverlapping(contents.as_ptr(), contents.len()) };
        Ok(())
    }
}
