use std::ptr;

use cudarc::driver::sys;

use super::{Address, Arguments, Event, Function, Graph, Handle, Pinned, Result, create, failed};

/// A queue of work on one GPU. No method waits for the work.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub(super) Handle<sys::CUstream_st>);

impl Stream {
    pub fn record(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.0.0, self.0.0))
    }

    /// Holds later work back until `event` has happened.
    pub fn follow(&self, event: &Event) -> Result<()> {
        call!(cuStreamWaitEvent(self.0.0, event.0.0, 0))
    }

    pub fn upload(&self, from: &Pinned, part: std::ops::Range<usize>, to: Address) -> Result<()> {
        assert!(part.end <= from.bytes);
        let start = from.start.0.wrapping_add(part.start);
        call!(cuMemcpyHtoDAsync_v2(to, start.cast(), part.len(), self.0.0))
    }

    pub fn download(&self, from: Address, bytes: usize, to: &mut Pinned) -> Result<()> {
        assert!(bytes <= to.bytes);
        call!(cuMemcpyDtoHAsync_v2(to.start.0.cast(), from, bytes, self.0.0))
    }

    /// Either end may be a peer's memory.
    pub fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes as usize, self.0.0))
    }

    pub fn fill(&self, at: Address, bytes: u64, word: u32) -> Result<()> {
        call!(cuMemsetD32Async(at, word, bytes as usize / 4, self.0.0))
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
        call!(cuLaunchKernel(function.0.0, x, y, z, threads, 1, 1, 0, self.0.0, parameters, extra))
    }

    /// Records what `enqueue` puts on this stream, without running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        call!(cuStreamBeginCapture_v2(self.0.0, mode))?;
        let enqueued = enqueue();
        let graph = create(|graph| call!(cuStreamEndCapture(self.0.0, graph)));
        let graph = enqueued.and(graph)?;
        create(|runnable| call!(cuGraphInstantiateWithFlags(runnable, graph.0, 0))).map(Graph)
    }

    pub fn replay(&self, graph: &mut Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0.0, self.0.0))
    }
}
