use std::ptr;

use cudarc::driver::sys;

use super::{Address, Arguments, Event, Exchange, Function, Graph, Handle, Pinned, Result, create};

/// A queue of work on one GPU. No method waits for the work.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub(super) Handle<sys::CUstream_st>);

impl Stream {
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: neither the event nor the stream is ever destroyed.
        unsafe { call!(cuEventRecord(event.0.0, self.0.0)) }
    }

    /// Holds later work back until `event` has happened.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: as for `record`.
        unsafe { call!(cuStreamWaitEvent(self.0.0, event.0.0, 0)) }
    }

    pub fn upload(&self, from: &Pinned, part: std::ops::Range<usize>, to: Address) -> Result<()> {
        let bytes = &from.bytes()[part];
        // SAFETY: pinned bytes are never freed or changed, so the copy may run at any time.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.0.0)) }
    }

    /// Like [`upload`](Self::upload), from the start of a buffer that the host may write later.
    pub fn send(&self, from: &mut Exchange, bytes: usize, to: Address) -> Result<()> {
        from.lend(self, bytes, |start| {
            let start = ptr::with_exposed_provenance(start as usize);
            // SAFETY: the bytes are within the buffer, which the host leaves alone until they are read.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to, start, bytes, self.0.0)) }
        })
    }

    pub fn download(&self, from: Address, bytes: usize, to: &mut Exchange) -> Result<()> {
        to.lend(self, bytes, |start| {
            let start = ptr::with_exposed_provenance_mut(start as usize);
            // SAFETY: the bytes fit the buffer, which the host leaves alone until they are written.
            unsafe { call!(cuMemcpyDtoHAsync_v2(start, from, bytes, self.0.0)) }
        })
    }

    /// Either end may be a peer's memory.
    pub fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()> {
        // SAFETY: both ends are device memory, which no reference of the host's points into.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes as usize, self.0.0)) }
    }

    pub fn fill(&self, at: Address, bytes: u64, word: u32) -> Result<()> {
        // SAFETY: it writes only device memory, and fails outside an allocation.
        unsafe { call!(cuMemsetD32Async(at, word, bytes as usize / 4, self.0.0)) }
    }

    pub fn launch<A: Arguments>(
        &self,
        function: Function<A>,
        [x, y, z]: [u32; 3],
        threads: u32,
        args: &A,
    ) -> Result<()> {
        let mut parameters = [ptr::from_ref(args).cast_mut().cast()];
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: `Module::function` checked that the kernel takes one `A`, which the driver
        // copies before it returns. A kernel reaches host memory only through `Exchange::lend`.
        unsafe {
            call!(cuLaunchKernel(
                function.handle.0,
                x,
                y,
                z,
                threads,
                1,
                1,
                function.shared_bytes,
                self.0.0,
                parameters,
                extra
            ))
        }
    }

    /// Records what `enqueue` puts on this stream, without running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is never destroyed, and only this thread's calls are affected.
        unsafe { call!(cuStreamBeginCapture_v2(self.0.0, mode)) }?;
        let enqueued = enqueue();
        // SAFETY: this thread began the capture, and it writes one handle, to `graph`.
        let graph = create(|graph| unsafe { call!(cuStreamEndCapture(self.0.0, graph)) });
        let graph = enqueued.and(graph)?;
        // SAFETY: the graph has just been captured, and it writes one handle, to `runnable`.
        create(|runnable| unsafe { call!(cuGraphInstantiateWithFlags(runnable, graph.0, 0)) })
            .map(Graph)
    }

    pub fn replay(&self, graph: &mut Graph) -> Result<()> {
        // SAFETY: a graph must not be used by two threads at once, and `&mut` ensures that.
        unsafe { call!(cuGraphLaunch(graph.0.0, self.0.0)) }
    }
}
